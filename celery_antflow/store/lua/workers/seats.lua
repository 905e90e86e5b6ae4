-- Calls that have a `seat`: a lease whose process starts them the moment they may.
--
-- A `with` block or a direct call has one from the start. A worker gives one to a call whose units
-- others have taken twice, so that it cannot starve. It keeps a pool slot free for that call, for
-- one lease at most.
local Seats = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Batch = require('policies.batch')
local Claims = require('workers.claims')
local Lease = require('workers.lease')

function Seats.take(tx, call, lease)
  call.seat = lease.id
  Lease.own(tx, lease, call)
end

function Seats.vacate(tx, call)
  local lease = not call.hold and Lease.find(tx, call.seat)
  call.seat = nil
  Timer.cancel(tx, call, 'unseat')
  if call.state ~= 'running' then Lease.disown(tx, call) end
  if not lease then return end
  Util.add(lease, 'seats', -1)
  Lease.wake(tx, lease)
end

-- A worker's call loses its seat, and goes back to the front of its lines.
function Seats.withdraw(tx, call)
  if call.members and call.state == 'running' then return Batch.dissolve(tx, call) end
  call.passed = nil
  Leaving.requeue(tx, call, true)
end

-- A worker has chosen a call that cannot start after all. Returns whether it has taken a slot.
function Seats.pass_over(tx, call, obstacle, lease)
  local needs_seat = Admission.pass_over(tx, call, obstacle)
  if needs_seat or obstacle.bound then
    call.urgent = true
    Seats.take(tx, call, lease)
    Util.add(lease, 'seats', 1)
    Timer.set(tx, call, 'unseat', tx.now + lease.ttl)
  end
  while not call.seat and call.needs[1] and call.needs[#call.needs].bound do
    Permits.release(tx, call, table.remove(call.needs))
  end
  Admission.advance(tx, call)
  return call.seat ~= nil
end

-- Tells a process that its hold has started, or was dropped.
function Seats.tell(tx, lease, call)
  if call.id ~= tx.asking then Lease.tell(tx, lease.id, {grant = Claims.grant(tx, call)}) end
end

-- Starts the call on its seat's lease. Returns false if that is gone.
function Seats.start(tx, call)
  local lease = Lease.find(tx, call.seat)
  if not lease then
    Leaving.orphan(tx, call)
    return false
  end
  Admission.start(tx, call, lease)
  if not call.hold then
    lease.handed = lease.handed or {}
    table.insert(lease.handed, call.id)
    Lease.wake(tx, lease)
    return true
  end
  Seats.tell(tx, lease, call)
  for _, need in ipairs(call.needs) do
    if need.held == 'active' then return true end
  end
  -- Rates alone leave nothing to release.
  Leaving.remove(tx, call)
  return true
end

-- Passes the calls that have started in the worker's seats to `hand_out`.
function Seats.hand_out(tx, lease, hand_out)
  for _, id in ipairs(lease.handed) do
    local call = Call.find(tx, id)
    if call and call.seat == lease.id and call.state == 'running' then
      Seats.vacate(tx, call)
      call.urgent = nil
      Call.touch(tx, call)
      if call.members then Batch.start(tx, call, lease) end
      hand_out(call)
    end
  end
  lease.handed = nil
end
