-- Completes the plan of a call whose sender could not know all of it.
--
-- No sender knows which group of workers will run its call, so it plans for the default group on a
-- route for any. The call joins the group of one of its queue's workers when it enters, or if there
-- is none, that of the worker that claims it. A sender that lacks the task's code plans nothing,
-- and the worker that claims such an `unplanned` call sends the plan back.
local Plan = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Conflict = require('policies.conflict')
local Routes = require('workers.routes')

local NONE = Util.NONE

-- The need for which the call's group is still open.
local function open_need(call)
  for _, need in ipairs(call.needs) do
    if need.per_group then
      if call.route and call.route:byte() == 42 then return need end
      need.per_group = nil
    end
  end
end

-- For a call that stands in no list, and holds nothing of this need unless the group is the
-- default.
function Plan.join_group(call, group)
  local need = open_need(call)
  if not need then return end
  call.route, need.per_group = group .. call.route:sub(2), nil
  if group == 'default' then return end
  need.family, need.id = need.id, need.id .. '[' .. group:gsub('@', '\\@') .. ']'
end

-- For a call that is about to enter.
function Plan.choose_group(tx, call)
  local worker = open_need(call) and Routes.any_worker(tx, call.route)
  if worker then Plan.join_group(call, worker.group or 'default') end
end

-- For a call that a worker has taken off the ready list. Returns whether it may start; if not, it
-- has gone to the line of that worker's group.
function Plan.adopt(tx, call, lease)
  local need, group = open_need(call), lease.group or 'default'
  if not need then return true end
  if group == 'default' then
    Plan.join_group(call, group)
    return true
  end
  Admission.step_back(tx, call)
  Permits.release(tx, call, need)
  Plan.join_group(call, group)
  call.turn = nil
  Admission.advance(tx, call)
  return false
end

-- `plan` has needs, per_worker, conflict, fair, batch, a time-out, acks_late and perhaps a route.
function Plan.complete(tx, call, plan)
  if call.revoked then return Leaving.drop(tx, call, call.revoked) end
  -- It has had no turn under its own key yet.
  Leaving.unwind(tx, call, not plan.fair)
  call.unplanned, call.token, call.route = nil, nil, plan.route or call.route
  for _, field in ipairs({'per_worker', 'timeout_fate', 'batch', 'acks_late'}) do
    call[field] = plan[field] or nil
  end
  call.fair = plan.fair or call.fair
  for _, need in ipairs(plan.needs) do
    if not Call.need_of(call, need.id) then call.needs[#call.needs + 1] = need end
  end
  Arrival.declare_needs(tx, call)
  if call.item and plan.timeout_fate == 'timed_out' then call.item.timeout = plan.timeout end
  if plan.timeout then Timer.set(tx, call, 'give_up', tx.now + plan.timeout) end
  call.conflict = plan.conflict or call.conflict
  if not plan.conflict or Conflict.enter(tx, call) then Arrival.begin(tx, call) end
end

-- The worker has found that the call must also wait for these needs, on whichever worker runs it.
function Plan.add_per_worker(call, needs)
  local is_known = {}
  call.per_worker = call.per_worker or {}
  for _, need in ipairs(call.per_worker) do is_known[need.id] = true end
  for _, need in ipairs(needs) do
    need.cost = need.cost or 1
    if not is_known[need.id] then table.insert(call.per_worker, need) end
  end
end

-- The call's per-worker needs, as needs of this worker's own limits.
function Plan.bind(tx, call, lease)
  if not call.per_worker then return NONE end
  local needs = {}
  for _, need in ipairs(call.per_worker) do
    if not need.paced then
      needs[#needs + 1] = {
        id = need.id .. '@' .. lease.node, family = need.family or need.id, size = need.size,
        cost = need.cost, per_call = need.per_call, unnumbered = need.unnumbered, bound = true,
        summed = need.summed,
      }
      Limit.declare(tx, needs[#needs])
    end
  end
  return needs
end
