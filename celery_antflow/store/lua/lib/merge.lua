-- `unique` and `debounce`: a send joins the call that stands for its key, in place of making one.
--
-- A call's first need is its key, a semaphore of one, so calls with one key never overlap. Calls
-- that a send may join carry the tag `merge.tag`. A tag goes with its call however that ends, so
-- no key can be left behind. `MergeRecord` in `store/protocol.py` describes `call.merge`.

local TAGS, TIMERS = PREFIX .. 'tags', PREFIX .. 'timers'
-- Only canvases put more than two calls under one tag.
local MOST_CANDIDATES = 8

local function joined_key(id) return PREFIX .. 'joined:' .. id end

local function is_overdue(key, member) return (tonumber(command('ZSCORE', key, member)) or NEVER) <= now end

-- No later send will join this call.
function Merge.close(tag, id) command('ZREM', TAGS, tag .. id) end

local function is_open(call)
  if call.timers and call.timers.give_up and is_overdue(TIMERS, 'give_up:' .. call.id) then
    Call.drop(call, call.timeout_fate)
  end
  if call.fate or call.revoked then return false end
  return call.merge.rule == 'finished' or not call.token
end

-- Its worker has died, and it will fail as soon as another worker is there to notice.
local function is_lost(call)
  return call.lease and not call.acks_late and is_overdue(PREFIX .. 'leases', call.lease)
end

-- The oldest call that a send with this tag may join.
local function find_standing(tag)
  local standing
  for _, id in ipairs(Call.tagged(tag, nil, MOST_CANDIDATES)) do
    local call = Call.find(id)
    if not is_open(call) then
      Merge.close(tag, id)
    elseif not is_lost(call) and not (standing and standing.merge.made < call.merge.made) then
      standing = call
    end
  end
  return standing
end

local function enter(call, message)
  local merge = call.merge
  merge.made = Store.next_number()
  if merge.rule == 'finished' or not (merge.retry or merge.awaited and merge.rule == 'debounce') then
    table.insert(call.tags, merge.tag)
  end
  Call.enter(call, message)
end

-- A retry is sent while the run before it still has the key, and it goes on with that key. It gets
-- its permit at once, but like any call it starts only when no other is running.
local function enter_retry(call, message)
  local key = call.needs[1]
  key.rank = digits(0)
  enter(call, message)
  if call.state == 'snoozed' then Permits.grant(call, key) end
end

-- For a message from the broker, whose sender has a task id of its own and must hear of its end.
local function enter_duplicate(call, message, standing_task_id)
  call.needs, call.per_worker, call.merge, call.delay, call.timeout = {}, nil, nil, nil, nil
  call.fate, call.standing = 'duplicate', standing_task_id
  Call.create(call, message)
  Endings.add(call)
end

-- Returns the task id of the call that this send has joined, if any.
local function join(call, message, is_from_sender)
  local merge = call.merge
  local standing = find_standing(merge.tag)
  if merge.rule == 'debounce' then
    local task_id = command('GET', joined_key(call.id))
    if task_id then return task_id end
    task_id = Debounce.join(standing, call, message, is_from_sender)
    -- The send has had its effect, and a copy of it must not have that effect again.
    if task_id and is_from_sender then
      command('SET', joined_key(call.id), task_id, 'PX', math.ceil(call.copy_window))
    end
    return task_id
  end
  if not standing then return nil end
  add(standing, 'joins', 1)
  Call.touch(standing)
  return standing.task_id, standing.id
end

-- Enters a new delivery, or has it join the call that stands. In that case `call.joined_to` tells a
-- sender the task id, and under `unique` the id of the call too.
function Merge.admit(call, message, is_from_sender)
  if call.merge.retry then return enter_retry(call, message) end
  if call.merge.awaited then return enter(call, message) end
  local task_id, call_id = join(call, message, is_from_sender)
  if not task_id then
    enter(call, message)
  elseif is_from_sender then
    call.joined_to = {task_id = task_id, call_id = call_id}
  else
    enter_duplicate(call, message, task_id)
  end
end

-- The sender has read the reply to this send, so it has sent no copy.
function Merge.confirm(id) command('DEL', joined_key(id)) end
