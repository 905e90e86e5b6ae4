-- The life of one need of a call. `need.held` is nil, then 'granted', then 'active' once the call
-- starts, and 'spent' when a rate has been charged or a place has been left for the next.
--
-- Only `fair` takes a grant away. A running block that needs the permit of a call that has not started
-- gets one more than the size, and that call finds the limit full when it tries to start.

-- Counts a grant (`change` is 1), or takes one back (-1).
local function count(limit, call, change, cost)
  local amount = change * cost
  add(limit, 'holders', change)
  add(limit, 'used', amount)
  if call.urgent then add(limit, 'borrowed', amount) end
  if not limit.per then return end
  if call.resumed then add(limit, 'resumed', amount) end
  limit.passes = limit.passes or {}
  add(limit.passes, tostring(call.priority), amount)
end

-- For a limit with no holders. Fractional costs leave rounding errors, and workers of release 0.1
-- do not keep all of these counters.
function Permits.reset(limit)
  limit.used, limit.active, limit.borrowed, limit.resumed = nil, nil, nil, nil
  limit.passes, limit.idle, limit.idle_since, limit.lent = nil, nil, nil, nil
end

-- A rate's grant is only a pass to go on to the next limit: the rate is charged when the call
-- starts. So a call need not wait for the passes of less urgent calls, which it will overtake.
function Permits.passes_ahead_of(limit, call)
  local units = limit.used or 0
  for priority, amount in pairs(limit.passes or NONE) do
    if tonumber(priority) > call.priority then units = units - amount end
  end
  return math.max(units, 0)
end

function Permits.grant(call, need)
  local limit = Limit.of(need)
  need.held = 'granted'
  count(limit, call, 1, need.cost)
  command('SADD', PREFIX .. 'holders:' .. need.id, call.id)
  Limit.touch(limit)
  Call.touch(call)
  if need.turn then Fair.grant(call, need) end
  if need.place then
    -- A stage's place is the item's from now on, and the one before it is given up.
    Permits.activate(call, need)
    for _, earlier in ipairs(call.needs) do
      if earlier.until_held == need.id and earlier.held == 'active' then
        Permits.release(call, earlier)
        earlier.held = 'spent'
      end
    end
    Item.on_place(call, need)
  end
end

local function take_slot(limit)
  if limit.spare_slots then
    add(limit, 'spare_slots', -1)
    return tonumber(command('ZPOPMIN', PREFIX .. 'slots:' .. limit.id)[1])
  end
  add(limit, 'next_slot', 1)
  return limit.next_slot - 1
end

local function return_slot(limit, slot)
  if slot + 1 == limit.next_slot then return add(limit, 'next_slot', -1) end
  add(limit, 'spare_slots', 1)
  command('ZADD', PREFIX .. 'slots:' .. limit.id, slot, slot)
end

function Permits.activate(call, need)
  local limit = Limit.of(need)
  if need.turn then Fair.end_turn(call, need, true) end
  if limit.per then
    Permits.release(call, need)
    Limit.charge(limit, need.cost)
    Line.unsettle(limit)
    need.held = 'spent'
    return
  end
  if not need.held then Permits.grant(call, need) end
  need.held, need.slot = 'active', take_slot(limit)
  add(limit, 'active', need.cost)
  Limit.touch(limit)
end

function Permits.deactivate(need)
  local limit = Limit.of(need)
  add(limit, 'active', -need.cost)
  return_slot(limit, need.slot)
  need.held, need.slot = 'granted', nil
  Line.unsettle(limit)
end

function Permits.release(call, need)
  if need.held == 'active' then Permits.deactivate(need) end
  if need.held ~= 'granted' then return end
  local limit = Limit.of(need)
  need.held = nil
  count(limit, call, -1, need.cost)
  if not limit.holders then Permits.reset(limit) end
  command('SREM', PREFIX .. 'holders:' .. need.id, call.id)
  Line.unsettle(limit)
  Call.touch(call)
end

function Permits.release_all(call)
  for i = #call.needs, 1, -1 do
    local need = call.needs[i]
    Permits.release(call, need)
    if need.turn then Fair.end_turn(call, need) end
  end
end

-- Gives back the grants from the `first` need on, of a call that has not started with them.
function Permits.give_back(call, first)
  local has_lost_a_permit = false
  call.next_rank = call.next_rank or call.rank
  for i = #call.needs, first, -1 do
    local need = call.needs[i]
    if need.held == 'granted' then
      Permits.release(call, need)
      has_lost_a_permit = has_lost_a_permit or not need.per
    end
  end
  -- A resumed call goes first at its rates only because it waits for nothing else.
  if call.resumed and has_lost_a_permit then
    Permits.give_back(call, 1)
    call.resumed = nil
  end
end

-- Passes the places that `from` holds to the needs of `to` that name them and say `carry`.
function Permits.carry_over(from, to)
  for _, need in ipairs(to.needs) do
    for _, old in ipairs(need.carry and from.needs or NONE) do
      if old.id == need.id and old.held == 'active' then
        need.held, need.slot, old.held, old.slot = 'active', old.slot, 'spent', nil
        command('SREM', PREFIX .. 'holders:' .. need.id, from.id)
        command('SADD', PREFIX .. 'holders:' .. need.id, to.id)
      end
    end
  end
end

function Permits.need_of(call, limit_id)
  for _, need in ipairs(call.needs) do
    if need.id == limit_id then return need end
  end
end

-- The first need that keeps the call from starting right now, and its position.
function Permits.obstacle(call)
  for i, need in ipairs(call.needs) do
    if need.held ~= 'active' and need.held ~= 'spent' then
      local limit = Limit.of(need)
      if Limit.delay(limit, limit.active, need.cost) > 0 then return need, i end
      if limit.urgent and Urgent.is_ahead_of(limit, call, need) then return need, i end
    end
  end
end
