-- `unique` and `debounce`: a send joins the call that stands for its key, in place of making one.
--
-- A call's first need is its key, a semaphore of one, so calls with one key never overlap. Calls
-- that a send may join carry the tag `merge.tag`. `MergeRecord` in `store/protocol.py` describes
-- `call.merge`.
local Merge = ...
local Memory = require('base.memory')
local Util = require('base.util')
local Admission = require('core.admission')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Debounce = require('policies.debounce')

-- Only canvases put more than two calls under one tag.
local MOST_CANDIDATES = 8

-- Under `period`, the memory has the call's task id, and this after it if it stores no result.
local NO_RESULT = ' -'

local function remember(tx, call)
  local merge = call.merge
  local note = merge.ignores_result and NO_RESULT or ''
  Memory.set(tx, merge.tag, call.task_id .. note, merge.period)
end

-- Returns the remembered task id, and whether that call stores a result.
local function recall(tx, merge)
  local text = merge.period and Memory.get(tx, merge.tag)
  if not text or text:sub(-#NO_RESULT) ~= NO_RESULT then return text, true end
  return text:sub(1, -#NO_RESULT - 1), false
end

-- Lets later sends join the call.
function Merge.open(tx, call)
  local merge = call.merge
  merge.made = merge.made or tx:next_number()
  if merge.rule == 'finished' or not (call.retry or merge.awaited and merge.rule == 'debounce') then
    Call.tag(tx, call, merge.tag)
  end
end

-- A call that will not succeed frees the key that `period` remembers.
function Merge.on_failure(tx, call)
  if recall(tx, call.merge) == call.task_id then Memory.forget(tx, call.merge.tag) end
end

local function is_open(tx, call)
  if call.give_up and call.give_up <= tx.now then Leaving.drop(tx, call, call.timeout_fate) end
  if call.fate or call.revoked then return false end
  return call.merge.rule == 'finished' or not call.token
end

-- Its worker has died, and it will fail as soon as another worker is there to notice.
local function is_lost(tx, call)
  if call.state ~= 'running' or call.acks_late then return false end
  return (tonumber(tx:run('ZSCORE', 'leases', call.lease)) or 0) <= tx.now
end

local function can_serve(tx, call, merge)
  if is_lost(tx, call) then return Merge.on_failure(tx, call) end
  local lacks_result = call.merge.ignores_result and not merge.ignores_result
  return call.id ~= merge.parent and not (lacks_result and call.state == 'running')
end

-- The oldest call that this send may join.
local function find_standing(tx, merge)
  local standing
  for _, call in ipairs(Call.tagged(tx, merge.tag, MOST_CANDIDATES)) do
    if not is_open(tx, call) then
      Call.untag(tx, call.id, merge.tag)
    elseif can_serve(tx, call, merge) then
      standing = standing and standing.merge.made < call.merge.made and standing or call
    end
  end
  return standing
end

local function raise_priority(tx, call, priority)
  local is_in_line = call.state == 'waiting' or call.state == 'ready'
  if is_in_line and call.seat then return end
  if is_in_line then Admission.step_back(tx, call) end
  for _, need in ipairs(call.needs) do
    -- A fair turn is listed under its priority, so it ends even where the call keeps a key.
    if need.arrived or not need.held then Permits.end_turn(tx, call, need) end
  end
  call.priority, call.turn = priority, nil
  if is_in_line then Admission.advance(tx, call) end
end

-- The send is to be no worse off than alone: the call takes the later expiry, the more urgent
-- priority and the earlier start, and stores its result if anyone wants that.
local function amend(tx, standing, call)
  local start = tx.now + (call.delay or 0)
  Call.touch(tx, standing)
  if standing.merge.ignores_result and not call.merge.ignores_result then
    standing.merge.ignores_result, standing.wants_result = nil, true
    if recall(tx, standing.merge) == standing.task_id then remember(tx, standing) end
  end
  local gives_up = call.timeout and start + call.timeout or Util.NEVER
  if standing.timeout_fate and gives_up > (standing.give_up or 0) then
    standing.expiry_waived, standing.timeout_fate = true, call.timeout_fate
    if standing.give_up and call.timeout then Timer.set(tx, standing, 'give_up', gives_up)
    else Timer.cancel(tx, standing, 'give_up') end
  end
  if (call.priority or 0) < standing.priority then
    raise_priority(tx, standing, call.priority or 0)
  end
  if standing.token or standing.retry then return end
  if standing.not_before then
    standing.not_before = math.min(standing.not_before, math.ceil(start))
  end
  if standing.wake and start < standing.wake then
    if call.delay then Timer.set(tx, standing, 'wake', start) else Arrival.wake(tx, standing) end
  end
end

local function remembered(tx, merge)
  local task_id, has_result = recall(tx, merge)
  if not (has_result or merge.ignores_result) then return nil end
  local parent = task_id and merge.parent and Call.find(tx, merge.parent)
  return not (parent and parent.task_id == task_id) and task_id or nil
end

-- Returns the task id of the call that this send has joined, if any, and the id of that call.
local function join(tx, call, message, is_from_sender)
  local merge = call.merge
  local standing = find_standing(tx, merge)
  if merge.rule == 'debounce' then
    return Debounce.join(tx, standing, call, message, is_from_sender)
  end
  if not standing then return remembered(tx, merge) end
  amend(tx, standing, call)
  return standing.task_id, standing.id
end

-- For a message from the broker, whose sender has a task id of its own and must hear of its end.
local function enter_duplicate(tx, call, message, standing_task_id)
  call.needs, call.per_worker, call.merge, call.delay, call.timeout = {}, nil, nil, nil, nil
  call.fate, call.standing = 'duplicate', standing_task_id
  Call.create(tx, call, message)
  Call.move(tx, call, 'ending')
end

-- Enters a new delivery, or has it join the call that stands. In that case `call.joined_to` tells a
-- sender the task id, and under `unique` the id of the call too.
function Merge.admit(tx, call, message, is_from_sender)
  local merge, task_id, call_id = call.merge, nil, nil
  if not (call.retry or merge.awaited) then
    task_id, call_id = join(tx, call, message, is_from_sender)
  end
  if not task_id then
    if merge.period and not call.retry then remember(tx, call) end
    Arrival.enter(tx, call, message)
  elseif is_from_sender then
    call.joined_to = {task_id = task_id, call_id = call_id}
  else
    enter_duplicate(tx, call, message, task_id)
  end
end

-- The sender has seen that this call has its result, so no send may join it.
function Merge.close(tx, tag, call_id, has_failed)
  Call.untag(tx, call_id, tag)
  local call = has_failed and Call.find(tx, call_id)
  if call and call.merge then Merge.on_failure(tx, call) end
end
