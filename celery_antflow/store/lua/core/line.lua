-- The line in front of a limit.
--
-- Its calls stand in *lanes*. Those of one lane are held up by the same things, such as the workers
-- of one queue. A member is the lane, the call's *order* (its priority and its turn) and its id.
-- While a limit has one lane, the first member is the head. Once it has several (`limit.mixed`),
-- the index `heads` has the first call of each lane that is open.
--
-- Running code has a line of its own, which goes by priority and rank.
local Line = ...
local Index = require('base.index')
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Repair = require('core.repair')
local News = require('workers.news')
local Ready = require('workers.ready')
local Routes = require('workers.routes')

local add = Util.add
local LANE_WIDTH, ORDER_WIDTH = 8, 20
-- More urgent than any call's own priority.
local FIRST = -999

-- The calls of an ordered key or a place must not pass one another, whatever holds them up.
Line.FIRM = 'firm....'
-- Calls that wait for an operator to change the limit. This lane is never open.
Line.ASIDE = 'aside...'
Line.URGENT = ''

function Line.order(priority, turn) return (priority == 0 and '5000' or 5000 + priority) .. turn end

-- An ordered key knows no priorities, but a call that comes back to it goes before all others.
function Line.order_at(call, need)
  if not need.ordered then return Line.order(call.priority, need.turn) end
  return Line.order(need.turn:sub(1, 1) == '0' and FIRST or 0, need.turn)
end

function Line.id_in(member) return member:sub(ORDER_WIDTH + 1) end

-- Whether one call has waited longer than another, or is more urgent.
function Line.is_before(one, other)
  if one.priority ~= other.priority then return one.priority < other.priority end
  return one.rank < other.rank
end

function Line.lane_of(tx, call, need)
  if need.ordered or need.place then return Line.FIRM end
  local name = (call.route and Routes.lane(tx, call.route) or '') .. (Ready.lane_of(tx, call) or '')
  if not need.per then return tx:label(name) end
  -- A rate's units spoil while they are reserved, so calls that lack other things may use them.
  local is_later = false
  for _, other in ipairs(call.needs) do
    if is_later and other.held ~= 'active' then name = name .. '\n' .. other.id end
    is_later = is_later or other == need
  end
  return tx:label(name)
end

local function key_and_member(call, need)
  if need.lane == Line.URGENT then
    return 'urgent:' .. need.id, Line.order(call.priority, call.rank) .. call.id
  end
  return 'line:' .. need.id, need.lane .. Line.order_at(call, need) .. call.id
end

function Line.first_in(tx, limit, prefix)
  local member = Index.first(tx, 'line:' .. limit.id, prefix)
  return member and member:sub(LANE_WIDTH + 1)
end

-- A lane closes once it has lent as much as the whole limit. It would only lend any more too.
local function is_open(tx, limit, lane)
  if lane == Line.ASIDE then return false end
  local lent = limit.lent and tonumber(tx:run('HGET', 'lent:' .. limit.id, lane))
  return not lent or lent < Limit.rule(tx, limit).largest - 1e-9
end

-- Lists the lane's first call as a head, in place of `before`.
function Line.reindex(tx, limit, lane, before)
  local after = Line.first_in(tx, limit, lane)
  if before then Index.remove(tx, 'heads:' .. limit.id, before) end
  if after and after ~= before then Index.remove(tx, 'heads:' .. limit.id, after) end
  if after and is_open(tx, limit, lane) then Index.add(tx, 'heads:' .. limit.id, after) end
end

-- A call of this lane waits at the limit, or has a reservation.
function Line.note_lane(tx, limit, lane)
  if limit.mixed or limit.lane == lane then return end
  if limit.lane or lane == Line.ASIDE then
    limit.mixed = true
    if limit.waiting then Line.reindex(tx, limit, limit.lane) end
  end
  limit.lane = not limit.mixed and lane or nil
end

local function change(tx, limit, key, member, verb, count)
  local is_urgent = key:byte() == 117
  local lane = limit.mixed and not is_urgent and member:sub(1, LANE_WIDTH)
  local before = lane and Line.first_in(tx, limit, lane)
  verb(tx, key, member)
  add(limit, is_urgent and 'urgent' or 'waiting', count)
  if lane then Line.reindex(tx, limit, lane, before) end
  Limit.unsettle(tx, limit)
end

-- The need has its `lane` and its `turn`.
function Line.add(tx, call, need)
  local limit, key, member = Limit.of(tx, need), key_and_member(call, need)
  if need.lane ~= Line.URGENT then Line.note_lane(tx, limit, need.lane) end
  change(tx, limit, key, member, Index.add, 1)
  call.line = need.id
  News.note(tx, call)
end

function Line.remove(tx, call)
  local need = Call.need_of(call, call.line)
  local key, member = key_and_member(call, need)
  change(tx, Limit.of(tx, need), key, member, Index.remove, -1)
  call.line = nil
end

-- How many calls of the same lane are ahead of a waiting call.
function Line.ahead_in_lane(tx, call)
  local need = Call.need_of(call, call.line)
  local key, member = key_and_member(call, need)
  return Index.run(tx, 'ZLEXCOUNT', key, '[' .. need.lane, '(' .. member)
end

-- Returns the call that `entry` (an order and an id) stands for, if it does wait at the limit.
local function waiter(tx, limit, entry)
  local call = Call.find(tx, Line.id_in(entry))
  return call and call.line == limit.id and call or nil
end

-- Takes out a member whose call has lost its record.
function Line.clear(tx, limit, key, member, entry)
  change(tx, limit, key, member, Index.remove, -1)
  if not Call.find(tx, Line.id_in(entry)) then Repair.salvage(tx, Line.id_in(entry)) end
end

-- Each of these returns a call, or nil if there is none, or false if it has only cleared one away.

function Line.urgent_head(tx, limit)
  local key = 'urgent:' .. limit.id
  local entry = Index.head(tx, key)
  if not entry then limit.urgent = nil end
  local call = entry and waiter(tx, limit, entry)
  if call or not entry then return call end
  Line.clear(tx, limit, key, entry, entry)
  return false
end

function Line.lane_head(tx, limit, lane, entry)
  entry = entry or Line.first_in(tx, limit, lane)
  local call = entry and waiter(tx, limit, entry)
  if call or not entry then return call end
  Line.clear(tx, limit, 'line:' .. limit.id, lane .. entry, entry)
  return false
end

-- Whether the line is sure to stay as it is, which most hand-overs can tell without reading a call:
-- the limit is full, and no reservation is behind the head.
function Line.is_stuck(tx, limit)
  if limit.mixed or limit.per then return false end
  local capacity = Limit.rule(tx, limit).capacity
  if (limit.used or 0) + (limit.reserved or 0) < capacity then return false end
  local member = limit.last_reserved and Index.head(tx, 'line:' .. limit.id)
  return not member or limit.last_reserved < member:sub(LANE_WIDTH + 1)
end

function Line.head(tx, limit)
  if limit.mixed then
    local entry = Index.head(tx, 'heads:' .. limit.id)
    local call = entry and waiter(tx, limit, entry)
    if call or not entry then return call end
    Index.remove(tx, 'heads:' .. limit.id, entry)
    Line.each_lane(tx, limit, function(lane) Line.lane_head(tx, limit, lane) end)
    return false
  end
  local member = Index.head(tx, 'line:' .. limit.id)
  if member then return Line.lane_head(tx, limit, limit.lane, member:sub(LANE_WIDTH + 1)) end
  tx:report('line of ' .. limit.id)
  limit.waiting = nil
end

-- Calls `visit` with each lane that has calls and its first entry, for at most `most` lanes.
function Line.each_lane(tx, limit, visit, most)
  local member = Index.first(tx, 'line:' .. limit.id, '')
  for _ = 1, most or Util.NEVER do
    if not member then return end
    local lane = member:sub(1, LANE_WIDTH)
    visit(lane, member:sub(LANE_WIDTH + 1))
    member = Index.first(tx, 'line:' .. limit.id, '', lane .. '\255')
  end
end

-- For a walk over the whole line: the member past `after`, and its call if that has a record.
function Line.next_member(tx, limit_id, after)
  local member = Index.first(tx, 'line:' .. limit_id, '', after)
  return member, member and Call.find(tx, Line.id_in(member:sub(LANE_WIDTH + 1)))
end
