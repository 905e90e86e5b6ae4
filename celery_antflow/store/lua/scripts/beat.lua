-- Renews a lease, reaps lapsed ones and runs the timers.
-- in:  lease, interval (ms between beats), open (the lease's record, until it is known to exist),
--      audit ({upto, known}: after an error, the holds that the process still wants)
-- out: {lost}; or born (which changes when the store loses its data), due, stop (as in an
--      exchange's reply), and damage (texts for the log)
local Script = ...
local Commit = require('core.commit')
local Timer = require('core.timer')
local Parts = require('pipeline.parts')
local Endings = require('workers.endings')
local Holds = require('workers.holds')
local Lease = require('workers.lease')
local Offers = require('workers.offers')

function Script.run(tx, input)
  tx:write_even_if_full()
  local meta = tx.meta
  local lease = Lease.find(tx, input.lease) or input.open and Lease.open(tx, input.open)
  if not lease then return '{"lost":true}' end
  Lease.renew(tx, lease)
  meta.overrides = tx:run('EXISTS', 'overrides') == 1 or nil
  Lease.reap_lapsed(tx, input.interval)
  if input.audit then Holds.audit(tx, lease, input.audit) end
  Timer.run_due(tx, true)
  if lease.queues then
    -- The last wake-up may have been lost on its way.
    if lease.is_woken or not lease.listening then
      lease.is_woken = nil
      Lease.wake(tx, lease)
    end
    Offers.check(tx, lease)
    Endings.announce(tx)
    Parts.end_lost(tx)
  end
  local reply = {born = meta.born, damage = meta.damage, stop = lease.stop}
  meta.damage = nil
  reply.due = Commit.run(tx, lease)
  return cjson.encode(reply)
end
