-- What operators see of some calls. Changes nothing.
-- in:  ids; or tag, and after (a call id); or cursor, to scan for the calls that are not owned,
--      asleep or in a line, and routes, whose lists of ready calls the scan leaves out too
-- out: {now, calls, cursor}
local Script = ...
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Line = require('core.line')
local Liveness = require('inspect.liveness')
local Split = require('pipeline.split')
local Lease = require('workers.lease')
local Ready = require('workers.ready')

local NONE = Util.NONE
local MOST_TAGGED, MOST_LANES = 100, 16

local function limit_of(tx, need) return Limit.find(tx, need.id) or Limit.blank(need) end

-- The per-worker need that has no room on any worker of the call's route, and one such limit.
local function scarce_need(tx, call)
  local workers = tx:run('SMEMBERS', 'workers:' .. call.route)
  for _, need in ipairs(call.per_worker) do
    local full
    for _, id in ipairs(workers) do
      local node = (Lease.find(tx, id) or NONE).node or ''
      local family = need.family or need.id
      full = limit_of(tx, {id = need.id .. '@' .. node, family = family, size = need.size})
      if Limit.delay(tx, full, 0, need.cost) == 0 then full = nil end
      if not full then break end
    end
    if full then return need, full end
  end
end

-- The need that keeps the call from starting, if there is one, and its limit.
local function need_in_the_way(tx, call)
  local need = call.line and Call.need_of(call, call.line)
  if need then return need, limit_of(tx, need) end
  if call.state ~= 'ready' then return nil end
  -- A call that was ready before a pause joins the line only when a worker tries to start it.
  for _, each in ipairs(call.needs) do
    local limit = limit_of(tx, each)
    if each.held ~= 'spent' and Limit.rule(tx, limit).paused then return each, limit end
  end
  if call.per_worker then return scarce_need(tx, call) end
end

local function calls_ahead(tx, call, need, limit)
  if call.state == 'ready' then
    local lane = Ready.lane_of(tx, call)
    local key = (lane and 'lanes:' or 'ready:') .. call.route
    return tx:run('ZLEXCOUNT', key, '[' .. (lane or ''), '(' .. (lane or '') .. Ready.member(call))
  end
  if not call.line then return nil end
  local ahead = Line.ahead_in_lane(tx, call)
  if limit.mixed and need.lane ~= Line.URGENT then
    local entry = Line.order_at(call, need) .. call.id
    Line.each_lane(tx, limit, function(lane)
      if lane == need.lane or lane == Line.ASIDE then return end
      ahead = ahead + tx:run('ZLEXCOUNT', 'line:' .. limit.id, '[' .. lane, '(' .. lane .. entry)
    end, MOST_LANES)
  end
  return ahead
end

local function reason_to_sleep(call)
  if call.members then return 'batch' end
  if call.token then return 'snooze' end
  if call.retry then return 'retry' end
  return call.merge and call.merge.wait and 'debounce' or 'delay'
end

local function describe(tx, call)
  local lease = call.lease and Lease.find(tx, call.lease)
  -- One wait can take a call through several lines and states.
  local is_waiting = call.state ~= 'running' and call.state ~= 'snoozed'
  local seen = {
    id = call.id, task_id = call.task_id, name = call.name, state = Call.shown_state(call),
    route = call.route, since = is_waiting and call.since or call.joined,
    rank = call.rank, fate = call.fate,
    hold = call.hold and true, node = lease and lease.node, fair = call.fair, holds = {},
    members = call.members, snoozes = call.snoozes, needs = {},
    lapsed = call.lease and Liveness.lapsed(tx, call.lease),
  }
  -- A member of a batch waits for whatever its batch does.
  local waiter = call.state == 'gathered' and Call.find(tx, call.batch.id) or call
  local need, limit = need_in_the_way(tx, waiter)
  if need then
    local rule = Limit.rule(tx, limit)
    seen.limit, seen.size, seen.paused, seen.cost = need.id, rule.size, rule.paused, need.cost
    seen.oversize = Limit.misfit(tx, limit, need.cost) == 'operator' or nil
  end
  if waiter.route and (waiter.state == 'ready' or seen.lapsed) then
    seen.staffed = Liveness.is_staffed(tx, waiter.route)
  end
  if waiter.wake then seen.wakes, seen.sleeps_for = waiter.wake, reason_to_sleep(waiter) end
  seen.ahead = calls_ahead(tx, waiter, need, limit)
  for _, each in ipairs(call.needs) do
    if each.held == 'reserved' or each.held == 'active' then table.insert(seen.holds, each.id) end
    table.insert(seen.needs, each.id)
  end
  for _, each in ipairs(call.per_worker or NONE) do table.insert(seen.needs, each.id) end
  return seen
end

local function scan(tx, input)
  local page, ids = tx:run('HSCAN', 'calls', input.cursor, 'COUNT', 200), {}
  for i = 1, #page[2], 2 do
    local call = Call.find(tx, page[2][i])
    local is_elsewhere = not call or call.lease or call.line or call.state == 'snoozed'
      or (call.state == 'ready' and input.routes[call.route]
        and tx:run('ZSCORE', 'ready:' .. call.route, Ready.member(call)))
    if not is_elsewhere then ids[#ids + 1] = call.id end
  end
  return ids, tostring(page[1])
end

function Script.run(tx, input)
  local ids, cursor, calls = input.ids or {}, nil, {}
  if input.tag then
    local tagged = Call.tagged(tx, input.tag, MOST_TAGGED, input.after)
    for i, call in ipairs(tagged) do ids[i] = call.id end
  elseif input.cursor then
    ids, cursor = scan(tx, input)
  end
  for _, id in ipairs(ids) do
    local call = Call.find(tx, id)
    -- A stage's place can also be held by an item that is split, for which no call stands.
    calls[#calls + 1] = call and describe(tx, call) or Split.describe(tx, id)
  end
  return cjson.encode({now = math.floor(tx.now), calls = calls, cursor = cursor})
end
