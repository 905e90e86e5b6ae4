-- A call's record and its states: waiting, ready, running, snoozed, ending.
--
-- As entered: id, name, task_id, route, priority, needs, per_worker, tags, conflict,
--   late (it is acks_late), unacked (ms for which the broker might deliver it again),
--   abandon (ms for which a broadcast call outlasts its worker),
--   hold (it waits in its caller's process and has no message), urgent, item (a pipeline's).

local CALLS, MESSAGES, TAGS = PREFIX .. 'calls', PREFIX .. 'messages', PREFIX .. 'tags'
local calls, changed_calls = {}, {}

function Call.find(id)
  local call = calls[id]
  if call == nil then
    local stored = command('HGET', CALLS, id)
    call = stored and decode(stored) or false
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

-- A gate call's reason to wait, and its limit, if they have changed since a worker last told of it.
local function untold_reason(call)
  if not calls[call.id] or call.hold then return nil end
  local limit = Call.blocker(call)
  local reason = limit and limit.id or call.state
  local is_parked = limit or reason == 'ready' or reason == 'snoozed'
  if is_parked and call.told ~= reason then return reason, limit end
end

-- Only a gate's exchange carries news, so any other script leaves its own with some worker.
function Call.leave_news()
  local teller
  for id, call in pairs(changed_calls) do
    local reason, limit = untold_reason(call)
    if reason and reason ~= 'snoozed' then
      teller = teller or Lease.find(command('SRANDMEMBER', PREFIX .. 'workers:') or '')
      if not teller then return end
      teller.untold = teller.untold or {}
      if #teller.untold < 128 then table.insert(teller.untold, id) end
      Lease.touch(teller)
      -- A ready call is most likely about to start, and its news can wait.
      if limit or not Lease.is_staffed(call.route) then Lease.wake(teller) end
    end
  end
end

function Call.take_news(lease)
  local news = {}
  for _, id in ipairs(lease.untold or {}) do
    if Call.find(id) and untold_reason(calls[id]) then Call.touch(calls[id]) end
  end
  lease.untold = nil
  for id, call in pairs(changed_calls) do
    local reason, limit = untold_reason(call)
    if reason then
      news[#news + 1] = {
        id = id, task_id = call.task_id, name = call.name, state = call.state, route = call.route,
        limit = limit and limit.id, size = limit and Limit.rule(limit).size, first = not call.told,
      }
      call.told = reason
    end
  end
  return news
end

function Call.save_all()
  for id, call in pairs(changed_calls) do
    if calls[id] then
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

-- `call.delay` (ms) enters it asleep. `call.patience` (ms) bounds its wait, and `call.impatient`
-- is its fate after that. It takes over the places of `predecessor` that its needs `carry`.
function Call.enter(call, message, predecessor)
  calls[call.id] = call
  call.rank, call.priority = Store.next_number(), call.priority or 0
  set_state(call, 'waiting')
  if message then command('HSET', MESSAGES, call.id, message) end
  for _, tag in ipairs(call.tags or {}) do command('ZADD', TAGS, 0, tag .. call.id) end
  for _, need in ipairs(call.needs) do
    need.cost = need.cost or 1
    local limit = Limit.of(need)
    if Limit.declare(limit, need) then Line.unsettle(limit) end
  end
  for _, need in ipairs(call.per_worker or {}) do need.cost = need.cost or 1 end
  if predecessor then Permits.carry_over(predecessor, call) end

  local delay, patience = call.delay, call.patience
  call.delay, call.patience = nil, nil
  if delay then
    set_state(call, 'snoozed')
    Timer.set(call, 'wake', delay)
  elseif call.urgent then
    Urgent.try(call)
  else
    Line.advance(call)
  end
  if patience and calls[call.id] and not call.fate then
    Timer.set(call, 'give_up', (delay or 0) + patience)
  end
end

function Call.start(call, lease)
  for _, need in ipairs(call.needs) do
    if need.held ~= 'active' and need.held ~= 'spent' then Permits.activate(call, need) end
  end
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
      slots[need.id], slot = need.slot, need.slot
      is_awaited = is_awaited or limit.waiting or limit.urgent
    end
  end
  return {
    id = call.id, token = call.token, slots = slots, slot = slot, task_id = call.task_id,
    name = call.name, snoozes = call.snoozes, again = call.again, awaited = is_awaited and true,
    fate = call.fate, limit = call.fate_limit, size = call.fate_size,
    unplanned = call.unplanned and {late = call.late, route = call.route},
  }
end

-- Takes the call out of whatever it is waiting in, and off its worker. It keeps its permits.
function Call.detach(call)
  if call.line then Line.leave(call) end
  if call.state == 'ready' then Ready.remove(call) end
  if call.state == 'ending' then command('ZREM', PREFIX .. 'endings', call.id) end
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
  for _, tag in ipairs(call.tags or {}) do command('ZREM', TAGS, tag .. call.id) end
  if not call.hold then command('HDEL', MESSAGES, call.id) end
  if call.unacked then
    local key = PREFIX .. 'tombstone:' .. call.id
    command('SET', key, call.copied and 1 or 0, 'PX', math.ceil(call.unacked))
  end
  calls[call.id] = false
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

function Call.snooze(call, delay)
  if call.revoked then return Call.drop(call, call.revoked) end
  prepare_to_resume(call)
  add(call, 'snoozes', 1)
  call.told = nil
  set_state(call, 'snoozed')
  if delay >= LONG_SNOOZE then delay = delay + -(now + delay) % GRID end
  Timer.set(call, 'wake', delay)
end

function Call.wake(call)
  if call.fate then return Call.await_ending(call) end
  -- With their first rank, the oldest pollers could keep the pool to themselves.
  call.rank = Store.next_number()
  set_state(call, 'waiting')
  Line.advance(call)
end

-- Puts a call that did not finish back at the front, with its grants.
function Call.requeue(call)
  if call.revoked then return Call.drop(call, call.revoked) end
  prepare_to_resume(call)
  for _, need in ipairs(call.needs) do
    if need.held == 'active' and not need.keep then Permits.deactivate(need) end
  end
  set_state(call, 'waiting')
  Line.advance(call)
end

-- Ids of up to `count` calls with the tag, after the call `after`.
function Call.tagged(tag, after, count)
  local members = command(
    'ZRANGEBYLEX', TAGS, '(' .. tag .. (after or ''), '(' .. tag .. '\255', 'LIMIT', 0, count)
  for i, member in ipairs(members) do members[i] = member:sub(#tag + 1) end
  return members
end
