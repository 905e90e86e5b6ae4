-- Chooses the calls that start in a worker's free slots, and says what the worker is told of each.
local Claims = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Call = require('core.call')
local Limit = require('core.limit')
local Line = require('core.line')
local Batch = require('policies.batch')
local Conflict = require('policies.conflict')
local Plan = require('policies.plan')
local Offers = require('workers.offers')
local Ready = require('workers.ready')
local Seats = require('workers.seats')
local Skips = require('workers.skips')

local NONE = Util.NONE
local MOST_CLAIMS = 64

-- What the process that runs or ends the call is told. See `Grant` in `store/protocol.py`.
function Claims.grant(tx, call)
  local grant = {
    id = call.id, token = call.token, slots = {}, task_id = call.task_id, name = call.name,
    route = call.route,
    waited = (call.state == 'running' and call.joined or tx.whole_now) - call.since,
    waited_for = call.fate_limit or call.waited_for, awaited = call.conflict and true,
    snoozes = call.snoozes, again = call.again, deliveries = call.deliveries,
    expiry_waived = call.expiry_waived, wants_result = call.wants_result,
    unplanned = call.unplanned and {acks_late = call.acks_late, route = call.route},
  }
  for _, need in ipairs(call.needs) do
    if need.held == 'active' then
      local limit = Limit.of(tx, need)
      grant.slots[need.id] = need.slot
      if limit.waiting or limit.urgent then grant.awaited = true end
      if not need.unnumbered then
        grant.slot = need.slot
        local is_all = need.cost >= Limit.rule(tx, limit).size and not need.place
        if is_all or need.key or Conflict.is_mutex(need) then grant.exclusive = true end
      end
    end
  end
  if call.fate then
    grant.fate, grant.limit, grant.size = call.fate, call.fate_limit, call.fate_size
    grant.problem, grant.standing = call.problem, call.standing
  end
  return grant
end

-- The id of the first of the call's per-worker limits that has no room on this worker, and the
-- call's need there if that costs more than an operator's size.
local function full_limit(tx, call, lease)
  for _, need in ipairs(call.per_worker) do
    if tx.paced[need.id] then
      lease.paced = lease.paced or {}
      lease.paced[need.id] = true
      return need.id
    end
  end
  local member = Ready.member(call)
  for _, need in ipairs(Plan.bind(tx, call, lease)) do
    local limit = Limit.of(tx, need)
    local misfit = Limit.misfit(tx, limit, need.cost)
    -- Light calls must not overtake a heavy one for ever.
    local is_behind = limit.urgent or (limit.first_wanted and limit.first_wanted < member)
    -- A cost that can never fit fails when the call tries to start.
    if misfit ~= 'declared' and (is_behind or Limit.delay(tx, limit, 0, need.cost) > 0) then
      limit.wanted_by = limit.wanted_by or {}
      limit.wanted_by[lease.id] = true
      if not (misfit or is_behind) then limit.first_wanted = member end
      Limit.touch(tx, limit)
      return need.id, misfit and need
    end
  end
end

local function skip_if_blocked(tx, call, lease)
  local limit_id, oversize = full_limit(tx, call, lease)
  if oversize and oversize.summed and (call.members or 0) > 1 then
    -- Gathering knows nothing of one worker's own size, and might make the same batch again.
    Batch.dissolve(tx, call, math.ceil(call.members / 2))
  elseif oversize and not call.oversize then
    -- It moves to the lanes of its own cost, so that calls that fit go on.
    Admission.step_back(tx, call)
    call.oversize = oversize.cost
    Admission.advance(tx, call)
  elseif limit_id then
    Skips.add(tx, lease, call, limit_id)
  end
  return not limit_id
end

-- The first call of a queue that the worker can take, or nil. False means: ask again.
local function first_call(tx, lease, subscription)
  local counts, first, its_route = Ready.counts(tx, subscription.id), nil, nil
  for _, route in ipairs(subscription.routes) do
    local member = counts[route] and Skips.first_open(tx, lease, route)
    if member and not (first and first < member) then first, its_route = member, route end
  end
  if not first then return nil end
  local call = Ready.call_of(tx, its_route, first)
  if call and call.per_worker and not Call.attempt(tx, call, skip_if_blocked, lease) then
    return false
  end
  return call
end

-- Returns whether the call has taken a slot.
local function try_to_start(tx, call, lease)
  Call.move(tx, call, 'admitting', true)
  if not Plan.adopt(tx, call, lease) then return false end
  for _, need in ipairs(Plan.bind(tx, call, lease)) do call.needs[#call.needs + 1] = need end
  local obstacle = Admission.obstacle(tx, call)
  if obstacle then return Seats.pass_over(tx, call, obstacle, lease) end
  for _, need in ipairs(call.per_worker or NONE) do tx.paced[need.id] = need.paced end
  Admission.start(tx, call, lease)
  if call.members then Batch.start(tx, call, lease) end
  return true
end

-- `ids` are the needs that stand for a Celery `rate_limit` that has no token on this worker now.
local function note_paced(tx, lease, ids)
  tx.paced = {}
  for _, id in ipairs(ids or NONE) do tx.paced[id] = true end
  for id in pairs(lease.paced or NONE) do
    if not tx.paced[id] then
      lease.paced[id] = nil
      Skips.reopen(tx, lease.id, id)
    end
  end
  if lease.paced and not next(lease.paced) then lease.paced = nil end
end

local function has_calls(tx, subscription)
  local counts = Ready.counts(tx, subscription.id)
  for _, route in ipairs(subscription.routes) do
    if counts[route] then return true end
  end
end

-- Starts up to `slots` calls on the lease, and passes each to `hand_out`, which returns whether the
-- reply has room for more. Returns whether the worker should ask again when it has a free slot.
function Claims.take(tx, lease, slots, paced_ids, hand_out)
  note_paced(tx, lease, paced_ids)
  slots = math.min(slots, MOST_CLAIMS)
  -- Skipping a call or a queue is cheap, but there may be any number of them.
  local looks = 4 * MOST_CLAIMS
  while looks > 0 do
    local subscription = Offers.first(tx, lease)
    if not subscription then return false end
    if slots <= 0 and has_calls(tx, subscription) then return true end
    local call = first_call(tx, lease, subscription)
    looks = looks - 1
    if call == nil then
      Offers.withdraw(tx, lease, subscription)
    elseif call and Offers.compares_priorities(lease)
      and subscription.offer:sub(1, 4) ~= Line.order(call.priority, '') then
      Offers.place(tx, lease, subscription, call.priority, true)
    elseif call then
      if Call.attempt(tx, call, try_to_start, lease) then
        slots = call.state == 'running' and not call.seat and not hand_out(call) and 0 or slots - 1
        if lease.queues > 1 then Offers.place(tx, lease, subscription, call.priority) end
      elseif not tx:spend() then
        slots = 0
      end
      Admission.settle_lines(tx)
    end
  end
  return true
end
