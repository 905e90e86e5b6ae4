-- A lease stands for one process: all that it holds comes back when it lapses.
local Lease = ...
local Index = require('base.index')
local Records = require('base.records')
local Util = require('base.util')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Repair = require('core.repair')
local Timer = require('core.timer')
local Ledger = require('inspect.ledger')
local Routes = require('workers.routes')

local PAGE = 64

local function calls_key(id) return 'lease:' .. id .. ':calls' end

function Lease.find(tx, id)
  local lease = Records.find(tx, 'lease:', id)
  return lease and lease.ttl and lease or nil
end

function Lease.touch(tx, lease) Records.touch(tx, 'lease:', lease.id) end

function Lease.renew(tx, lease) tx:run('ZADD', 'leases', tx.now + lease.ttl, lease.id) end

-- `lease` has id, ttl (ms), node, and for a pool process `child`, the name that its worker knows.
function Lease.open(tx, lease)
  Records.put(tx, 'lease:', lease)
  Lease.renew(tx, lease)
  if lease.child then tx:run('HSET', 'children', lease.child, lease.id) end
  return lease
end

function Lease.own(tx, lease, call)
  if call.lease == lease.id then return end
  call.lease = lease.id
  Index.add(tx, calls_key(lease.id), call.id)
end

function Lease.disown(tx, call)
  if call.lease then Index.remove(tx, calls_key(call.lease), call.id) end
  call.lease = nil
end

-- Takes a call that has lost its record off the lease. Returns whether the lease had it.
function Lease.remove_lost(tx, lease, call_id)
  return Index.run(tx, 'ZREM', calls_key(lease.id), call_id) == 1
end

function Lease.call_ids(tx, lease) return Index.run(tx, 'ZRANGE', calls_key(lease.id), 0, -1) end

function Lease.any_id(tx) return tx:run('ZRANGE', 'leases', -1, -1)[1] end

function Lease.tell(tx, lease_id, news)
  tx:run('RPUSH', 'inbox:' .. lease_id, cjson.encode(news))
end

-- Has a worker make an exchange. One wake-up is enough until it has.
function Lease.wake(tx, lease)
  tx.woken = tx.woken or {}
  tx.woken[lease.id] = lease
  Lease.touch(tx, lease)
end

function Lease.send_wake_ups(tx)
  for id, lease in pairs(tx.woken) do
    if Lease.find(tx, id) and not lease.is_woken then Lease.tell(tx, id, {wake = true}) end
    lease.is_woken = true
  end
  tx.woken = nil
end

-- A failover can lose the last writes: a leave, whose permits would then stay taken for as long as
-- the worker lives, or a claim. Returns the ids of the calls that are not the worker's after all.
function Lease.audit(tx, lease, tokens, reclaimed)
  for id, token in pairs(reclaimed or Util.NONE) do tokens[id] = token end
  for _, id in ipairs(Lease.call_ids(tx, lease)) do
    local call = Call.find(tx, id)
    if call and call.lease == lease.id and not call.seat and tokens[id] ~= call.token then
      Call.attempt(tx, call, Leaving.orphan)
    end
  end
  local disowned = {}
  for id, token in pairs(tokens) do
    local call = Call.find(tx, id)
    if not call or call.lease ~= lease.id or call.token ~= token then table.insert(disowned, id) end
  end
  return disowned
end

-- Takes back what a lease that is gone still has. `has_lapsed`: its process did not end it.
function Lease.reap(tx, id, has_lapsed)
  while true do
    local call_id = Index.head(tx, calls_key(id))
    if not call_id then return end
    if not tx:spend() then return Timer.resume(tx, 'reap', id, has_lapsed) end
    local call = Call.find(tx, call_id)
    if not call then Repair.salvage(tx, call_id)
    elseif call.lease == id then Call.attempt(tx, call, Leaving.orphan, has_lapsed) end
    Index.remove(tx, calls_key(id), call_id)
  end
end

function Lease.close(tx, lease, has_lapsed)
  if lease.queues then Routes.set(tx, lease, Util.NONE) end
  Records.delete(tx, 'lease:', lease.id)
  tx:run('DEL', 'lease:' .. lease.id .. ':reply', tx.prefix .. 'inbox:' .. lease.id)
  tx:run('ZREM', 'leases', lease.id)
  if lease.child and tx:run('HGET', 'children', lease.child) == lease.id then
    tx:run('HDEL', 'children', lease.child)
  end
  Timer.resign(tx, lease)
  Lease.reap(tx, lease.id, has_lapsed or false)
end

-- Closes the leases that had lapsed at `moment`.
function Lease.close_lapsed(tx, moment)
  for _, id in ipairs(tx:run('ZRANGEBYSCORE', 'leases', 0, moment, 'LIMIT', 0, PAGE)) do
    local lease = Lease.find(tx, id)
    if not lease then
      tx:report('record of the lease ' .. id)
      lease = Records.put(tx, 'lease:', {id = id, ttl = 0, queues = 1})
    end
    if moment >= (tx.meta.back_at or 0) + lease.ttl / 2 then
      if not tx:spend() then break end
      Ledger.count(tx, 'lost_leases', 1)
      Lease.close(tx, lease, true)
    end
  end
  if tx.steps <= 0 then Timer.resume(tx, 'lapse', moment) end
end

-- After a silence from everyone, the store was probably away, so peers get time to renew.
function Lease.reap_lapsed(tx, beat_interval)
  local meta, now = tx.meta, tx.whole_now
  if meta.beat_at and now - meta.beat_at > 2.5 * beat_interval then meta.back_at = now end
  meta.beat_at = now
  Lease.close_lapsed(tx, now)
end
