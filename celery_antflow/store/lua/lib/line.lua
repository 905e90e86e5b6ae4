-- The line in front of a limit. Members are `rank .. call id`, scored by priority.

local unsettled, is_unsettled, next_unsettled = {}, {}, 1

function Line.unsettle(limit)
  Limit.touch(limit)
  if not is_unsettled[limit.id] then
    is_unsettled[limit.id] = true
    unsettled[#unsettled + 1] = limit
  end
end

function Line.member(call) return call.rank .. call.id end

function Line.call_of(member) return member and Call.find(member:sub(17)) end

function Line.head(limit)
  return Line.call_of(command('ZRANGE', PREFIX .. 'line:' .. limit.id, 0, 0)[1])
end

-- For walking a sorted set over many scripts. Starts again if `member` has left it.
function Line.member_after(key, member)
  local index = (member and command('ZRANK', key, member) or -1) + 1
  return command('ZRANGE', key, index, index)[1]
end

function Line.comes_before(one, other)
  if one.priority ~= other.priority then return one.priority < other.priority end
  return tonumber(one.rank) < tonumber(other.rank)
end

-- A resumed call holds its other permits already. If it waited for the pass of a call that waits
-- for those, neither would move; so it goes first, and ignores such passes.
local RESUMED_FIRST = -1000

local function delay_for(limit, call, need)
  local taken = limit.used
  if call.resumed and limit.per then taken = limit.resumed end
  return Limit.delay(limit, taken, need.cost)
end

function Line.leave(call)
  local limit = Limit.find(call.line)
  command('ZREM', PREFIX .. 'line:' .. limit.id, Line.member(call))
  add(limit, 'waiting', -1)
  Stall.count_waiter(limit, call, -1)
  if limit.latest and limit.latest[call.name] == call.id then
    limit.latest[call.name] = nil
    if not next(limit.latest) then limit.latest = nil end
  end
  call.line = nil
  Line.unsettle(limit)
  Call.touch(call)
end

-- Applies `on_conflict`. True if the call itself was dropped.
local function resolve_conflict(limit, call)
  if call.conflict == 'skip' then
    -- A holder that no worker can start is about to give way.
    if limit.stalled then return false end
    Call.drop(call, 'skipped', limit)
    return true
  end
  local rival = limit.latest and limit.latest[call.name] and Call.find(limit.latest[call.name])
  if rival and tonumber(rival.rank) > tonumber(call.rank) then
    Call.drop(call, 'superseded', limit)
    return true
  end
  if rival then Call.drop(rival, 'superseded', limit) end
  limit.latest = limit.latest or {}
  limit.latest[call.name] = call.id
  return false
end

local function join(limit, call)
  if call.conflict and limit.id:sub(1, 6) == 'mutex:' and resolve_conflict(limit, call) then
    return
  end
  local score = call.priority + (call.resumed and limit.per and RESUMED_FIRST or 0)
  command('ZADD', PREFIX .. 'line:' .. limit.id, score, Line.member(call))
  add(limit, 'waiting', 1)
  Stall.count_waiter(limit, call, 1)
  call.state, call.line, call.joined = 'waiting', limit.id, math.floor(now)
  Line.unsettle(limit)
end

-- Takes the call's permits in order, up to the first limit that is full.
function Line.advance(call)
  Call.touch(call)
  for _, need in ipairs(call.needs) do
    if not need.held then
      local limit = Limit.of(need)
      if limit.waiting or delay_for(limit, call, need) > 0 then return join(limit, call) end
      Permits.grant(call, need)
    end
  end
  if call.conflict then call.conflict, call.drops_rivals = nil, true end
  if call.seat then Urgent.try(call) else Ready.add(call) end
end

function Line.hand_over(limit, call)
  Stats.count_wait(limit, now - call.joined)
  Line.leave(call)
  Permits.grant(call, Permits.need_of(call, limit.id))
  Line.advance(call)
end

local function settle(limit)
  while limit.waiting do
    local call = Line.head(limit)
    local need = Permits.need_of(call, limit.id)
    local delay = delay_for(limit, call, need)
    local is_hopeless = Limit.never_fits(limit, need.cost)
    if delay > 0 and not is_hopeless and not Stall.can_give_way(limit) then
      return Timer.settle_in(limit, delay)
    end
    if not Store.spend() then return Timer.settle_in(limit, 0) end
    if is_hopeless then Call.drop(call, 'too_costly', limit)
    elseif delay == 0 then Line.hand_over(limit, call)
    else Stall.give_way(limit) end
  end
end

function Line.settle_all()
  while unsettled[next_unsettled] do
    local limit = unsettled[next_unsettled]
    next_unsettled = next_unsettled + 1
    settle(limit)
    if limit.wanted_by then Ready.recall(limit) end
    is_unsettled[limit.id] = nil
    if limit.urgent then Urgent.unsettle(limit) end
  end
  if was_used(Run) and Run.feed_all() then return Line.settle_all() end
end
