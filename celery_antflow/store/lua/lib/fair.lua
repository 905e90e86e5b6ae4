-- Weighted turns in a line, for calls that have `fair` ({key, weight}).
--
-- A line stays one sorted set, but a call is sorted by the place of its turn (see `turns.lua`) and
-- not by its arrival. While it stands there, `call.rank` is that place and `call.arrival` keeps its
-- arrival. Its turn at a limit is `need.turn`, and its turn for a worker is `call.turn`.
--
-- While any call has a turn in a line, every call that joins it takes one. Those without `fair`
-- share one key. Each priority has turns of its own.
--
-- A turn at a limit lasts until the call starts. Otherwise the key that came first would get a
-- throttle's whole burst, or all of a semaphore, before any worker was free. So a holder that has
-- not started gives its permit to a waiter whose turn is earlier.

-- A call that has had its turn and comes back goes before all others. This is three years.
local HEAD_START = 1e14

-- The first call with this score in a sorted set.
local function head_of(key, score)
  return Line.call_of(command('ZRANGEBYSCORE', key, score, score, 'LIMIT', 0, 1)[1])
end

local function place_of(turn) return turn and turn.owner and tonumber(turn.place) or NEVER end

-- The name of the turns that the call must take here, or nil if nobody takes turns.
local function line_for(call, name, score)
  local line = score .. ':' .. name
  if call.fair and not Turns.clock(line) then Turns.open(line) end
  return Turns.clock(line) and line or nil
end

local function first_turn(line, call)
  return {line = line, place = digits(tonumber(call.rank) - HEAD_START)}
end

local function owner_of(call, lane) return encode({call.fair and call.fair.key or false, lane}) end

local function stand(call, turn)
  if not turn then return end
  call.arrival, call.rank = call.rank, turn.place
  Turns.index(turn.line, 'a', call.arrival, call)
end

-- The call has been taken out of the sorted set in which it stood with `turn`.
function Fair.step_out(call, turn)
  if turn then Turns.unindex(turn.line, 'a', call.arrival, call) end
  call.rank, call.arrival = call.arrival, nil
end

-- The call has reached a limit. `score` is its score in that limit's line.
function Fair.reach(call, need, score)
  local line = not (need.turn or need.ordered) and line_for(call, need.id, score)
  if not line then return end
  local has_had_turn = call.next_rank
  need.turn = has_had_turn and first_turn(line, call) or Turns.take(line, owner_of(call), call, NEVER)
end

-- The call is about to be added to the limit's line.
function Fair.join_line(call, need, score)
  Fair.reach(call, need, score)
  stand(call, need.turn)
end

-- The call is about to be added to its ready list or lane. All routes of a queue share its turns.
function Fair.join_ready(call)
  if call.turn then Fair.end_turn(call, call) end
  local name = 'queue:' .. Routes.broker(call.route) .. Routes.queue(call.route)
  local line = line_for(call, name, call.priority)
  if not line then return end
  if Store.is_new(call.rank) then
    -- A lane or a route can stand still while the rest of its queue moves on. Its newcomers then
    -- count from its head, or they would be behind all of its backlog.
    local lane = call.per_worker and Ready.lane_key(call)
    local head = head_of(lane or Ready.key(call.route), call.priority)
    local is_alike = head and (lane or not head.per_worker)
    call.turn = Turns.take(line, owner_of(call, lane), call, place_of(is_alike and head.turn))
  else
    call.turn = first_turn(line, call)
  end
  stand(call, call.turn)
end

-- The call has been granted the limit. It keeps the permit for certain if it has run before, if a
-- process waits for it, or if `on_conflict` has put it in an order with its rivals.
function Fair.grant(call, need)
  if need.turn.owner and not (call.resumed or call.seat or call.conflict or call.drops_rivals) then
    Turns.index(need.turn.line, 'g', need.turn.place, call)
  end
end

local function move(call, turn, need, place)
  Turns.remove(turn, call)
  turn.place = digits(place)
  Turns.index(turn.line, 'k' .. turn.owner, turn.place, call)
  Call.touch(call)
  if need and call.line == need.id then Line.move(call, turn.place)
  elseif not need and call.state == 'ready' then Ready.move(call, turn.place)
  elseif need and need.held == 'granted' then Fair.grant(call, need) end
end

-- A call that starts with a borrowed permit must not move the clock past those that still wait.
local function serve(turn, need)
  local head = need and head_of(Line.key(need.id), turn.line:match('^[^:]*'))
  local place = tonumber(turn.place)
  local latest = place_of(head and Permits.need_of(head, need.id).turn)
  return math.max(place, Turns.advance(turn.line, math.min(place, latest)))
end

-- Ends the turn of `holder`, which is the call or one of its needs.
--
-- A key owes nothing for a call that never started, so its next call moves up. Without that, a key
-- whose calls time out faster than they start would fall ever further behind.
function Fair.end_turn(call, holder, has_started)
  local turn = holder.turn
  holder.turn = nil
  Turns.remove(turn, call)
  if not turn.owner then return end
  local from = has_started and serve(turn, holder ~= call and holder) or tonumber(turn.place)
  local following, its_turn, need = Turns.next_after(turn, from + (has_started and turn.step or 0))
  if not following then return end
  local place = from + (has_started and its_turn.step or 0)
  if place < tonumber(its_turn.place) then move(following, its_turn, need, place) end
end

-- The holder that must give the limit up to the waiter that has this turn, if there is one.
function Fair.later_holder(turn)
  local holder = turn.owner and Turns.last_holder_after(turn)
  return holder and not holder.seat and holder or nil
end

-- The call gives up its turns from the need at `position` on, and arrives there anew.
function Fair.start_over(call, position)
  for i = position, #call.needs do
    if call.needs[i].turn then Fair.end_turn(call, call.needs[i]) end
    call.needs[i].rank = nil
  end
  call.rank, call.next_rank = Store.next_number(), nil
end

-- Sends a holder back to the limit's line, where it still has its turn.
function Fair.send_back(call, limit)
  Call.detach(call)
  local is_later = false
  for i, need in ipairs(call.needs) do
    if is_later and need.turn then Fair.end_turn(call, need) end
    if need.id == limit.id then
      Permits.give_back(call, i)
      is_later = true
    end
    if is_later then need.rank = nil end
  end
  call.rank, call.next_rank = Store.next_number(), nil
  Line.advance(call)
end

-- Of the calls that take turns with this one where it stands, the one that has stood longest.
function Fair.oldest_beside(call)
  local turn = (call.line and Permits.need_of(call, call.line) or call).turn
  return turn and Turns.oldest(turn.line) or call
end
