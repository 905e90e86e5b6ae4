-- A call's record and its states: waiting, ready, running, snoozed, ending.
--
-- `CallRecord` in `store/protocol.py` describes the fields with which a call enters. A hold, which
-- is a `with` block or a direct call, has `hold` and no message. The store adds, among others:
--   state, since   its state, and when it began to wait, run or sleep
--   line           the limit in whose line it stands
--   lease, token   the process that has it, and the fencing token of that grant
--   seat           a lease that keeps a slot or a thread free, to start it the moment it may
--   fate           why it will never run
--   deliveries     how many times in a row it was cut short and came back

local CALLS, MESSAGES, TAGS = PREFIX .. 'calls', PREFIX .. 'messages', PREFIX .. 'tags'
local calls, changed_calls = {}, {}

local function read(id)
  local stored = command('HGET', CALLS, id)
  if not stored then return nil end
  local is_json, call = pcall(decode, stored)
  local is_whole = is_json and type(call) == 'table' and type(call.needs) == 'table'
    and call.rank and call.state
  return is_whole and call or nil
end

-- A record that cannot be read counts as missing.
function Call.find(id)
  local call = calls[id]
  if call == nil then
    call = read(id) or false
    calls[id] = call
    if call then call.id = id end
  end
  return call or nil
end

function Call.touch(call) changed_calls[call.id] = call end

function Call.message(id) return command('HGET', MESSAGES, id) or '' end

-- The limit that the call waits for, if any.
function Call.blocker(call)
  local id = call.line or call.obstacle
  return id and Limit.find(id)
end

-- Runs `step(call, ...)` and returns its value. Redis does not undo a script that fails, so an error
-- must not end this one. It ends the call instead.
function Call.attempt(call, step, ...)
  local is_done, result = pcall(step, call, ...)
  if is_done then return result end
  local problem = tostring(type(result) == 'table' and result.err or result)
  -- A command that the server forbids is no fault of the call.
  if problem:find('NOPERM') or problem:find('ACL') or problem:find('user executing') then
    error(result, 0)
  end
  Repair.salvage(call.id, nil, problem)
end

-- The calls that this script has changed and not removed.
function Call.changed()
  local list = {}
  for id in pairs(changed_calls) do list[#list + 1] = calls[id] or nil end
  return list
end

function Call.save_all()
  for id in pairs(changed_calls) do
    local call = calls[id]
    if call then
      if call.item then Item.on_save(call) end
      call.id = nil
      command('HSET', CALLS, id, encode(call))
      call.id = id
    else
      command('HDEL', CALLS, id)
    end
  end
  changed_calls = {}
end

local function set_state(call, state)
  call.state, call.since = state, math.floor(now)
  Call.touch(call)
end

function Call.create(call, message)
  calls[call.id] = call
  call.rank, call.priority = Store.next_number(), call.priority or 0
  set_state(call, 'waiting')
  if message then command('HSET', MESSAGES, call.id, message) end
  for _, tag in ipairs(call.tags or NONE) do command('ZADD', TAGS, 0, tag .. call.id) end
end

-- Deletes the call's record, message and tags, and nothing else.
function Call.erase(id)
  local call = calls[id] or {id = id}
  for _, tag in ipairs(call.tags or NONE) do command('ZREM', TAGS, tag .. id) end
  if not call.hold then command('HDEL', MESSAGES, id) end
  calls[id] = false
  Call.touch(call)
end

-- Enters a new call. It takes over the places of `predecessor` that its needs `carry`.
function Call.enter(call, message, predecessor)
  Call.create(call, message)
  for _, need in ipairs(call.needs) do
    need.cost = need.cost or 1
    local limit = Limit.of(need)
    if Limit.declare(limit, need) then Line.unsettle(limit) end
  end
  for _, need in ipairs(call.per_worker or NONE) do need.cost = need.cost or 1 end
  if predecessor then Permits.carry_over(predecessor, call) end
  if call.sent then Conflict.remember(call) end

  local delay, timeout = call.delay, call.timeout
  call.delay, call.timeout = nil, nil
  if delay then
    set_state(call, 'snoozed')
    Timer.set(call, 'wake', delay)
  elseif call.urgent then
    Urgent.try(call)
  else
    Line.advance(call)
  end
  if timeout and calls[call.id] and not call.fate then
    Timer.set(call, 'give_up', (delay or 0) + timeout)
  end
end

function Call.start(call, lease)
  for _, need in ipairs(call.needs) do
    if need.held ~= 'active' and need.held ~= 'spent' then Permits.activate(call, need) end
  end
  call.waited, call.next_rank = math.floor(now - call.since), nil
  Timer.cancel(call, 'give_up')
  Timer.cancel(call, 'unseat')
  call.token, call.resumed, call.passed = Store.next_number(), nil, nil
  Lease.own(lease, call)
  set_state(call, 'running')
end

-- What the process that runs or ends the call is told.
function Call.grant(call)
  local slots, slot = {}, nil
  local is_awaited = call.drops_rivals
  for _, need in ipairs(call.needs) do
    if need.held == 'active' then
      local limit = Limit.of(need)
      slots[need.id] = need.slot
      if not need.unnumbered then slot = need.slot end
      is_awaited = is_awaited or limit.waiting or limit.urgent
    end
  end
  return {
    id = call.id, token = call.token, slots = slots, slot = slot, task_id = call.task_id,
    name = call.name, snoozes = call.snoozes, again = call.again, awaited = is_awaited and true,
    fate = call.fate, limit = call.fate_limit, size = call.fate_size, problem = call.problem,
    deliveries = call.deliveries, waited_for = call.fate_limit or call.waited_for,
    waited = call.state == 'running' and call.waited or math.floor(now - call.since),
    unplanned = call.unplanned and {acks_late = call.acks_late, route = call.route}, standing = call.standing,
  }
end

-- Takes the call out of whatever it is waiting in, and off its worker. It keeps its permits.
function Call.detach(call)
  if call.line then Line.leave(call) end
  if call.state == 'ready' then Ready.remove(call) end
  if call.state == 'ending' then Endings.remove(call) end
  if call.seat then
    Urgent.leave(call)
    Urgent.unseat(call)
  end
  Ready.unbind(call)
  Lease.disown(call)
  Call.touch(call)
end

function Call.remove(call)
  Call.detach(call)
  Timer.cancel_all(call)
  Permits.release_all(call)
  if call.copy_window then Intake.leave_tombstone(call) end
  Call.erase(call.id)
end

-- A call that runs again pays its rates again.
local function prepare_to_resume(call)
  Call.detach(call)
  for _, need in ipairs(call.needs) do
    if need.per and need.held == 'spent' then need.held, call.resumed = nil, true end
  end
end

-- Long snoozes end on a grid, so that one script wakes several pollers and one more claims them.
local LONG_SNOOZE, GRID = 2000, 25

-- The call keeps its permits and frees its slot for `delay` ms.
function Call.sleep(call, delay)
  if call.revoked then return Call.drop(call, call.revoked) end
  prepare_to_resume(call)
  call.told = nil
  set_state(call, 'snoozed')
  if delay >= LONG_SNOOZE then delay = delay + -(now + delay) % GRID end
  Timer.set(call, 'wake', delay)
end

function Call.snooze(call, delay)
  add(call, 'snoozes', 1)
  call.deliveries = nil
  Call.sleep(call, delay)
end

local function arrive_anew(call)
  call.rank, call.next_rank, call.longest_wait, call.waited_for = Store.next_number(), nil, nil, nil
  for _, need in ipairs(call.needs) do need.rank = nil end
  set_state(call, 'waiting')
  Line.advance(call)
end

-- With their first rank, the oldest pollers could keep the pool to themselves.
function Call.wake(call)
  if call.fate then Endings.add(call) else arrive_anew(call) end
end

-- Puts a call that did not finish back at the front, with its grants.
function Call.requeue(call)
  if call.revoked then return Call.drop(call, call.revoked) end
  prepare_to_resume(call)
  for _, need in ipairs(call.needs) do
    if need.held == 'active' and not need.place then Permits.deactivate(need) end
  end
  set_state(call, 'waiting')
  Line.advance(call)
end

-- Makes a call that was running queue for its permits again. An item keeps its places.
function Call.send_to_back(call)
  if call.revoked then return Call.drop(call, call.revoked) end
  prepare_to_resume(call)
  for _, need in ipairs(call.needs) do
    if not need.place then Permits.release(call, need) end
  end
  call.resumed = nil
  arrive_anew(call)
end

-- Ids of up to `count` calls with the tag, after the call `after`.
function Call.tagged(tag, after, count)
  local ids = {}
  local members = command(
    'ZRANGEBYLEX', TAGS, '(' .. tag .. (after or ''), '(' .. tag .. '\255', 'LIMIT', 0, count)
  for _, member in ipairs(members) do
    local id = member:sub(#tag + 1)
    if Call.find(id) then ids[#ids + 1] = id else command('ZREM', TAGS, member) end
  end
  return ids
end
