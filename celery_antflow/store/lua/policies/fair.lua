-- Weighted turns in a line, for calls that have `fair` ({key, weight}).
--
-- Such a call's turn is a virtual time and not that of its arrival. A limit or a queue has a clock
-- for each priority: the latest turn whose call has started. A new turn comes one step after its
-- key's last turn, or after the clock if that is later, so an idle key saves up no credit. A step
-- is 1 / weight of a round. (This is self-clocked fair queueing.)
--
-- While any call has such a turn in a line, every call that joins it takes one. Those without
-- `fair` share one key. A turn at a limit lasts until the call starts, so a waiter can take back
-- the reservation of a call whose turn is later.
--
-- The *holder* of a turn is a need, or for a turn in a queue the call itself. The index `turns` has
-- two members for it: its key, its turn and the call's id; and 'a', its arrival and the id.
local Fair = ...
local Index = require('base.index')
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Line = require('core.line')
local Permits = require('core.permits')
local Ready = require('workers.ready')

local digits = Util.digits
local ROUND = 100000
-- Above this a number would lose its last digit.
local LAST_TURN = 9e15
local KEY_WIDTH, NUMBER_WIDTH = 17, 16

local function step_of(call)
  return math.floor(ROUND / (call.fair and call.fair.weight or 1) + 0.5)
end

local function key_of(call, lane)
  local name = call.priority .. (lane or '') .. (call.fair and ' ' .. call.fair.key or '')
  return 'k' .. Util.label(name, KEY_WIDTH - 1)
end

local function turn_in(member)
  return tonumber(member:sub(KEY_WIDTH + 1, KEY_WIDTH + NUMBER_WIDTH))
end

-- `line` is the record of a limit or a queue. A lane can stand still while the rest of its line
-- moves on. Its newcomers then count from `lane_head()`, or they would be behind all of its
-- backlog.
local function take(tx, line, holder, call, key, lane_head)
  local index, priority = 'turns:' .. line.id, tostring(call.priority)
  line.clocks = line.clocks or {}
  -- A new clock starts after the arrival of every call that is in the line already.
  local clock = tonumber(line.clocks[priority] or tx:next_number())
  local last = line.turns and Index.last(tx, index, key)
  local start = last and turn_in(last) or 0
  -- This tick keeps keys that arrive one after another in that order.
  if not last then clock = clock + 1 end
  if start < clock then
    local head = line.turns and lane_head()
    start = math.max(start, math.min(clock, head and head.arrived and tonumber(head.turn) or clock))
  end
  holder.turn = digits(math.min(start + step_of(call), LAST_TURN))
  holder.arrived, line.clocks[priority] = tx.whole_now, digits(clock)
  Index.add(tx, index, key .. holder.turn .. call.id)
  Index.add(tx, index, 'a' .. digits(holder.arrived) .. call.id)
  Util.add(line, 'turns', 1)
end

-- Returns the key's next call and an earlier turn for it, if it should move up. A key owes nothing
-- for a call that never started. Without that, a key whose calls time out faster than they start
-- would fall ever further behind.
local function finish(tx, line, holder, call, key, was_served)
  local index, priority = 'turns:' .. line.id, tostring(call.priority)
  local member, turn = key .. holder.turn .. call.id, tonumber(holder.turn)
  Index.remove(tx, index, member)
  Index.remove(tx, index, 'a' .. digits(holder.arrived) .. call.id)
  holder.arrived = nil
  Util.add(line, 'turns', -1)
  if not line.turns then
    line.clocks = nil
    return nil
  end
  if was_served then
    local clock = math.max(tonumber(line.clocks[priority]) or 0, turn)
    line.clocks[priority], turn = digits(clock), math.min(clock + step_of(call), LAST_TURN)
  end
  local following = Index.first(tx, index, key, member)
  if not following or turn_in(following) <= turn then return nil end
  local id = following:sub(KEY_WIDTH + NUMBER_WIDTH + 1)
  local next_call = Call.find(tx, id)
  Index.remove(tx, index, following)
  if not next_call or next_call.fate then return nil end
  Index.add(tx, index, key .. digits(turn) .. id)
  Call.touch(tx, next_call)
  return next_call, digits(turn)
end

local function call_in(tx, entry) return entry and Call.find(tx, Line.id_in(entry)) end

function Fair.take_turn_at_limit(tx, call, need, limit)
  take(tx, limit, need, call, key_of(call), function()
    local head = call_in(tx, Line.first_in(tx, limit, need.lane .. Line.order(call.priority, '')))
    return head and Call.need_of(head, need.id)
  end)
  Limit.touch(tx, limit)
end

function Fair.end_turn_at_limit(tx, call, need, was_served)
  local limit = Limit.of(tx, need)
  local following, turn = finish(tx, limit, need, call, key_of(call), was_served)
  Limit.touch(tx, limit)
  if not following then return end
  local its_need = Call.need_of(following, need.id)
  local is_waiting, is_reserved = following.line == need.id, its_need.held == 'reserved'
  if is_waiting then Line.remove(tx, following) end
  if is_reserved then Permits.set(tx, following, its_need, nil) end
  its_need.turn = turn
  if is_reserved then Permits.set(tx, following, its_need, 'reserved') end
  if is_waiting then Line.add(tx, following, its_need) end
end

-- All routes of a queue share its turns.
function Fair.take_turn_in_queue(tx, call, queue)
  local lane, priority = Ready.lane_of(tx, call), Line.order(call.priority, '')
  take(tx, queue, call, call, key_of(call, lane), function()
    if lane then return call_in(tx, Ready.first_in_lane(tx, call.route, lane .. priority)) end
    local head = call_in(tx, Index.first(tx, 'ready:' .. call.route, priority))
    return head and not head.per_worker and head
  end)
end

function Fair.end_turn_in_queue(tx, call, queue, was_served)
  local key = key_of(call, Ready.lane_of(tx, call))
  local following, turn = finish(tx, queue, call, call, key, was_served)
  if not following then return end
  Ready.change(tx, following, Index.remove)
  following.turn = turn
  Ready.change(tx, following, Index.add)
end

-- When the oldest of the calls that have a turn in this line arrived there.
function Fair.oldest_arrival(tx, line)
  local member = line.turns and Index.first(tx, 'turns:' .. line.id, 'a')
  return member and tonumber(member:sub(2, 1 + NUMBER_WIDTH))
end
