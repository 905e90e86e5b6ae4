-- Requests for permits by `with` blocks and direct calls, which wait in their own process.
-- A request has `call`, and `once` if it is to leave the line unless the permits are free now.
local Holds = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Claims = require('workers.claims')
local Lease = require('workers.lease')
local Seats = require('workers.seats')

-- A full store still serves the blocks of running tasks, since it empties only as those finish.
-- `lease` is a lease, or the record that will open one.
function Holds.is_served_when_full(tx, request, lease)
  return Call.find(tx, request.call.id) or request.call.task_id or lease.child or lease.queues
end

local function describe_wait(tx, call)
  local need = Call.need_of(call, call.line)
  local limit = Limit.of(tx, need)
  local rule = Limit.rule(tx, limit)
  local waiting, delay = {limit = limit.id, size = rule.size}, Limit.delay(tx, limit, 0, need.cost)
  if limit.per and delay ~= Util.NEVER then
    local ahead = ((limit.urgent or 0) + (limit.waiting or 0) - 1) * need.cost
    waiting.retry_after = delay + ahead / rule.leak
  end
  return waiting
end

-- Enters the request, unless it is there. Returns {grant} or {waiting = {limit, size,
-- retry_after}}.
function Holds.ask(tx, request, lease)
  local call = Call.find(tx, request.call.id)
  -- The process reads its grant in the reply, so it needs no news of it.
  tx.asking = request.call.id
  if not call then
    call = request.call
    call.seat = lease.id
    Arrival.enter(tx, call)
    if call.state == 'waiting' then Seats.take(tx, call, lease) end
  end
  Admission.settle(tx)
  tx.asking = nil
  if call.state ~= 'waiting' then return {grant = Claims.grant(tx, call)} end
  local waiting = describe_wait(tx, call)
  if request.once then Leaving.remove(tx, call) end
  return {waiting = waiting}
end

-- Returns whether the store still had the hold.
function Holds.release(tx, id)
  local call = Call.find(tx, id)
  if call then Call.attempt(tx, call, Leaving.remove) end
  return call ~= nil
end

-- After an error, removes the holds up to the number `upto` that the process no longer knows.
function Holds.audit(tx, lease, audit)
  for _, id in ipairs(Lease.call_ids(tx, lease)) do
    local call = Call.find(tx, id)
    if call and call.hold and call.hold <= audit.upto and not audit.known[id] then
      Holds.release(tx, id)
    end
  end
end
