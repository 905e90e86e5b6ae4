-- The one rule by which calls, blocks and a pipeline's items get what they need.
--
-- A call goes through its needs in order. It reserves each limit that has room, and stands in the
-- line of the first that has none. With every need reserved it is ready. Units count only when it
-- starts, so at that moment each limit is checked again.
--
-- A reservation of capacity is not a promise. A waiter that is ahead of it in the line's order
-- takes it back, and once it has gone unused for a moment it is lent to calls of other lanes. A key
-- gives order, so its reservation is never touched. A place in a pipeline counts as soon as it is
-- granted.
--
-- An `urgent` call occupies a process while it waits. It waits only for calls that have started,
-- and takes all its needs at once. Otherwise it could wait for a call that needs its very slot.
local Admission = ...
local Util = require('base.util')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Line = require('core.line')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Ledger = require('inspect.ledger')
local Batch = require('policies.batch')
local Conflict = require('policies.conflict')
local Fair = require('policies.fair')
local Run = require('pipeline.run')
local Seats = require('workers.seats')
local Skips = require('workers.skips')

local NONE, add = Util.NONE, Util.add
-- A ready call that has a free worker is claimed well within this many ms.
local UNUSED_TOO_LONG = 100

-- A turn ahead of all ordinary ones, for a call that has had its turn and must come back.
function Admission.front_turn(turn) return '0' .. turn:sub(2) end

local function take_turn(tx, call, need, limit)
  need.lane = Line.lane_of(tx, call, need)
  if need.turn then return end
  if (call.fair or limit.clocks) and not need.ordered then
    return Fair.take_turn_at_limit(tx, call, need, limit)
  end
  need.turn = tx:next_number()
end

local function grant(tx, call, need)
  if need.place then Permits.take(tx, call, need) else Permits.reserve(tx, call, need) end
end

local function set_aside(tx, call, need)
  Call.detach(tx, call)
  need.lane, need.turn = Line.ASIDE, need.turn or call.rank
  Call.move(tx, call, 'waiting', need)
end

-- A limit that the call has held since before an operator paused it.
local function paused_need(tx, call)
  if not tx.meta.overrides then return nil end
  for _, need in ipairs(call.needs) do
    local is_kept = need.held == 'active' and not need.until_held
    if is_kept and Limit.rule(tx, Limit.of(tx, need)).paused then return need end
  end
end

-- What is lent cannot be taken back, so the call itself gives way to a waiter that is ahead of it.
local function must_give_way(tx, call, need, limit)
  local first = need.held == 'lent' and Line.first_in(tx, limit, need.lane)
  return first and first < Line.order_at(call, need)
end

-- The first need that keeps the call from starting right now, and its position.
function Admission.obstacle(tx, call)
  for position, need in ipairs(call.needs) do
    if need.held ~= 'active' and need.held ~= 'spent' then
      local limit = Limit.of(tx, need)
      local is_promised = need.held and need.lane == Line.URGENT
      if Limit.delay(tx, limit, not is_promised and limit.promised, need.cost) > 0 then
        return need, position
      end
      if must_give_way(tx, call, need, limit) then return need, position end
      local rival = limit.urgent and not is_promised and Line.urgent_head(tx, limit)
      if rival and Line.is_before(rival, call) then return need, position end
    end
  end
  return paused_need(tx, call)
end

-- Starts a call on a lease, whether or not its limits have room.
function Admission.start(tx, call, lease)
  for _, need in ipairs(call.state == 'gathered' and NONE or call.needs) do
    if need.held ~= 'active' and need.held ~= 'spent' then Permits.take(tx, call, need) end
  end
  if call.give_up then Timer.cancel(tx, call, 'give_up') end
  call.token = tx:next_number()
  call.passed, call.turn, call.longest_wait, call.told = nil, nil, nil, nil
  Call.move(tx, call, 'running', lease)
end

local function leave_line(tx, call, limit)
  local waited = math.max(0, math.floor(tx.now - call.joined))
  Ledger.note_wait(limit, waited)
  if waited >= (call.longest_wait or 0) then
    call.longest_wait, call.waited_for = waited, limit.id
  end
  Call.detach(tx, call)
end

local function hand_over(tx, call, limit)
  leave_line(tx, call, limit)
  grant(tx, call, Call.need_of(call, limit.id))
  Admission.advance(tx, call)
end

-- Urgent calls could keep a limit too full for the head of its line for ever. So an older head gets
-- its reservation as if they were not there, and competes with them when it tries to start.
local function overtake(tx, call, limit)
  limit.overtaken = (limit.waiting or limit.reservations) and true
  local head = limit.waiting and Line.head(tx, limit)
  local need = head and Line.is_before(head, call) and Call.need_of(head, limit.id)
  if not need or need.place then return end
  local taken = (limit.used or 0) - (limit.borrowed or 0) + (limit.reserved or 0)
  if taken + need.cost <= Limit.rule(tx, limit).capacity then
    Call.attempt(tx, head, hand_over, limit)
    limit.overtaken = true
  end
end

local function advance_urgently(tx, call)
  local obstacle, position = Admission.obstacle(tx, call)
  for i, need in ipairs(call.needs) do
    if need.held ~= 'active' and need.held ~= 'spent' then
      if need.held then Permits.set(tx, call, need, nil) end
      need.lane = Line.URGENT
      -- It keeps its keys. It also keeps its turn at an earlier rate, or two budgets might never
      -- have room at one moment.
      local is_kept = i < (position or 0) and (need.key or (need.per and obstacle.per))
      if is_kept then Permits.reserve(tx, call, need) end
    end
  end
  if not obstacle then
    if not Seats.start(tx, call) then return end
    for _, need in ipairs(call.needs) do
      -- A key stays with this call alone, or the head would go before this call's retry.
      if not need.key then overtake(tx, call, Limit.of(tx, need)) end
    end
  elseif position then
    Call.move(tx, call, 'waiting', obstacle)
  else
    set_aside(tx, call, obstacle)
  end
end

-- Returns true if the call has to stop at this need, and has been moved.
local function stops_at(tx, call, need)
  local limit = Limit.of(tx, need)
  local must_wait = limit.waiting or limit.urgent or limit.lent
    or Limit.delay(tx, limit, limit.reserved, need.cost) > 0
  if must_wait and call.conflict == 'skip' and Conflict.skips(tx, call, need, limit) then
    return true
  end
  take_turn(tx, call, need, limit)
  if must_wait then Call.move(tx, call, 'waiting', need) else grant(tx, call, need) end
  return must_wait
end

-- Takes an `admitting` call as far as it can go.
function Admission.advance(tx, call)
  if call.urgent then return advance_urgently(tx, call) end
  -- A call that will sleep or gather takes only its keys and places first.
  local is_pausing = call.not_before or call.batch
  for _, need in ipairs(call.needs) do
    local is_wanted = not need.held and (not is_pausing or need.key or need.place)
    if is_wanted and stops_at(tx, call, need) then return end
  end
  local due, paused = call.not_before, paused_need(tx, call)
  call.not_before = nil
  if due then Call.move(tx, call, 'snoozed', due)
  elseif paused then set_aside(tx, call, paused)
  elseif call.batch then Batch.gather(tx, call)
  elseif not call.hold then Call.move(tx, call, 'ready')
  else
    call.urgent = true
    advance_urgently(tx, call)
  end
end

-- Gives up the reservations of capacity, and that of `lost` even if it is a key. The call keeps its
-- turns, so it comes back to the front of those lines.
function Admission.step_back(tx, call, lost)
  Call.detach(tx, call)
  for _, need in ipairs(call.needs) do
    if Permits.is_reserved(need) and (need == lost or not need.key) then
      Permits.set(tx, call, need, nil)
    end
  end
end

-- The call goes back to the line of `lost`, and keeps what it has at earlier limits. If it asked
-- for those again, it could take them from the very call that has taken `lost`, and so on for ever.
local function take_back(tx, call, lost)
  Call.detach(tx, call)
  Permits.set(tx, call, lost, nil)
  local is_later = false
  for _, need in ipairs(call.needs) do
    local is_capacity = Permits.is_reserved(need) and not need.key
    if is_later and (is_capacity or not need.held) then Permits.release(tx, call, need) end
    is_later = is_later or need == lost
  end
  Admission.advance(tx, call)
end

local function lend(tx, call, need)
  Permits.set(tx, call, need, 'lent')
  Call.touch(tx, call)
end

-- Frees reserved units for the head of the line. Returns true, or else the ms until it could.
local function make_room(tx, limit, head, need)
  local last, its_need = Permits.reserver(tx, limit, 'last')
  if last and Line.order_at(head, need) < Line.order_at(last, its_need) then
    Call.attempt(tx, last, take_back, its_need)
    return true
  end
  local has_lent = false
  while last and limit.mixed do
    local first, unused = Permits.reserver(tx, limit, 'first')
    local delay = first and first.joined + UNUSED_TOO_LONG - tx.now or Util.NEVER
    if delay > 0 then return has_lent or delay end
    Call.attempt(tx, first, lend, unused)
    has_lent = true
    if not tx:spend() then return true end
  end
  return Util.NEVER
end

-- Moves the head of a line on. Returns the ms for which the line must wait instead, if it must.
local function serve(tx, call, limit)
  local need = Call.need_of(call, limit.id)
  local misfit = Limit.misfit(tx, limit, need.cost)
  local delay = Limit.delay(tx, limit, limit[call.urgent and 'promised' or 'reserved'], need.cost)
  if delay > 0 and not misfit then
    if call.urgent or not limit.reserved or Limit.rule(tx, limit).paused then return delay end
    if tx.steps <= 0 then return 0 end
    local room = make_room(tx, limit, call, need)
    if room ~= true then return math.min(delay, room) end
    tx:spend()
  elseif not tx:spend() then return 0
  elseif misfit and (call.members or 0) > 1 then Batch.dissolve(tx, call)
  elseif misfit == 'declared' then Leaving.drop(tx, call, 'too_costly', limit)
  elseif misfit then set_aside(tx, call, need)
  elseif call.urgent then
    leave_line(tx, call, limit)
    advance_urgently(tx, call)
  else hand_over(tx, call, limit) end
end

local function readmit(tx, call)
  local need = Call.need_of(call, call.line)
  Call.detach(tx, call)
  if need.held then Permits.end_turn(tx, call, need) end
  Admission.advance(tx, call)
end

-- Returns true once no call is set aside any more.
local function review(tx, limit)
  while not Limit.rule(tx, limit).paused do
    local call = Line.lane_head(tx, limit, Line.ASIDE)
    if call == nil then break end
    if not tx:spend() then return false end
    if call then Call.attempt(tx, call, readmit) end
  end
  limit.review = nil
  return true
end

local function serve_line(tx, limit, count, head_of)
  while limit[count] and (count == 'urgent' or not Line.is_stuck(tx, limit)) do
    local call = head_of(tx, limit)
    if call == nil then return end
    local rival = call and limit.urgent and not call.urgent and Line.urgent_head(tx, limit)
    if rival and Line.is_before(rival, call) then return end
    local delay
    if call then delay = Call.attempt(tx, call, serve, limit)
    elseif not tx:spend() then delay = 0 end
    if delay then return Timer.settle_in(tx, limit, delay) end
  end
end

-- Moves every line that may be able to move. It leaves the urgent ones to `Admission.settle`, so
-- that a worker can first claim the calls that running code would overtake.
function Admission.settle_lines(tx)
  local unsettled = tx.unsettled
  if not (unsettled[1] or tx.to_feed) then return end
  repeat
    local position = 1
    while unsettled[position] do
      local limit = unsettled[position]
      if limit.review and not review(tx, limit) then
        Timer.settle_in(tx, limit, 0)
      else
        serve_line(tx, limit, 'waiting', Line.head)
      end
      if limit.wanted_by then Skips.recall(tx, limit) end
      if limit.urgent then
        tx.urgent = tx.urgent or {}
        tx.urgent[#tx.urgent + 1] = limit
      end
      unsettled[limit], position = nil, position + 1
    end
    for i = position - 1, 1, -1 do unsettled[i] = nil end
  until not (tx.to_feed and Run.feed_all(tx))
end

function Admission.settle(tx)
  Admission.settle_lines(tx)
  while tx.urgent do
    local limits = tx.urgent
    tx.urgent = nil
    for _, limit in ipairs(limits) do serve_line(tx, limit, 'urgent', Line.urgent_head) end
    Admission.settle_lines(tx)
  end
end

-- A worker has chosen the call, and `obstacle` keeps it from starting. Returns true if others have
-- now taken its units so often that it needs a seat.
function Admission.pass_over(tx, call, obstacle)
  local limit = Limit.of(tx, obstacle)
  local was_robbed = (obstacle.held == 'lent' and not must_give_way(tx, call, obstacle, limit))
    or (obstacle.held == 'reserved' and limit.overtaken)
  if was_robbed and obstacle.cost <= Limit.rule(tx, limit).largest then add(call, 'passed', 1) end
  call.turn = call.turn and Admission.front_turn(call.rank)
  Admission.step_back(tx, call, obstacle)
  if obstacle.key and not obstacle.held then
    -- Running code has its key for now. No other call may get that first.
    Permits.end_turn(tx, call, obstacle)
    obstacle.ordered, obstacle.turn = true, Admission.front_turn(obstacle.turn or call.rank)
  end
  return (call.passed or 0) >= 2
end
