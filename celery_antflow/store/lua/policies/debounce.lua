-- A debounced call sleeps. A send that joins it makes it sleep again, and replaces all of the call
-- but its ids.
local Debounce = ...
local Memory = require('base.memory')
local Util = require('base.util')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Timer = require('core.timer')
local Conflict = require('policies.conflict')
local Routes = require('workers.routes')

local NEVER = Util.NEVER

-- Makes the call sleep for the debounce, or for its countdown if that is longer.
local function set_delay(tx, call, deadline)
  local merge, countdown = call.merge, call.delay or 0
  local delay = math.max(merge.wait, countdown)
  deadline = deadline or merge.max_wait and math.ceil(tx.now + math.max(merge.max_wait, delay))
  merge.deadline, call.delay = deadline, math.min(delay, (deadline or NEVER) - tx.now)
  -- A time-out counts from the end of the delay, but an expiry is a fixed moment.
  if call.timeout_fate == 'expired' then call.timeout = call.timeout + countdown - call.delay end
end

-- The message, as if it had been sent with another task id. Both are UUIDs that Celery made up, so
-- they are equally long, and no argument contains them.
local function with_task_id(message, old, new)
  local pieces, start = {}, 1
  while true do
    local first, last = message:find(old, start, true)
    pieces[#pieces + 1] = message:sub(start, first and first - 1)
    if not first then return table.concat(pieces, new) end
    start = last + 1
  end
end

local function needs_text(needs)
  local parts = {}
  for i, need in ipairs(needs or {}) do parts[i] = need.id .. ' ' .. (need.cost or 1) end
  return table.concat(parts, '\n')
end

local function has_same_needs(tx, one, other)
  return Routes.queue(tx, one.route) == Routes.queue(tx, other.route)
    and needs_text(one.needs) == needs_text(other.needs)
    and needs_text(one.per_worker) == needs_text(other.per_worker)
end

-- The earlier senders are to be no worse off than alone.
local function inherit_wishes(standing, new)
  new.priority = math.min(new.priority or 0, standing.priority)
  if new.merge.ignores_result and not standing.merge.ignores_result then
    new.merge.ignores_result, new.wants_result = nil, true
  end
end

local function replace_call(tx, standing, call, message)
  local new = Util.copy(call)
  new.id, new.task_id, new.told = standing.id, standing.task_id, standing.told
  new.merge.made, new.has_new_message = standing.merge.made, true
  -- The first tag is that of the task id.
  new.tags[1] = standing.tags[1]
  inherit_wishes(standing, new)
  set_delay(tx, new, standing.merge.deadline)
  -- The tombstone stays that of the first send, and may have been confirmed already.
  local copy_window, copied = standing.copy_window, standing.copied
  standing.copy_window, new.copy_window = nil, nil
  Leaving.remove(tx, standing)
  Arrival.enter(tx, new, message)
  new.copy_window, new.copied = copy_window, copied
end

-- The call keeps its place, or a steady stream of sends would keep it from ever starting.
local function replace_message(tx, standing, call, message)
  Call.set_message(tx, standing.id, message)
  standing.has_new_message = true
  standing.merge.ignores_result = standing.merge.ignores_result and call.merge.ignores_result
  standing.wants_result = call.merge.ignores_result and not standing.merge.ignores_result or nil
  Call.touch(tx, standing)
  if standing.timeout_fate ~= 'expired' and call.timeout_fate ~= 'expired' then return end
  standing.timeout_fate = call.timeout_fate
  Timer.cancel(tx, standing, 'give_up')
  if call.timeout then
    Timer.set(tx, standing, 'give_up', tx.now + (call.delay or 0) + call.timeout)
  end
end

-- Messages from the broker can come in any order, and an older one must not undo a newer one.
-- Returns the task id of a send that is known to be newer than this one.
local function newer_send(tx, call, standing, is_from_sender)
  local merge = call.merge
  if not is_from_sender then
    local sender, task_id = Conflict.newer_than(tx, merge.tag, merge)
    -- Two senders' clocks may differ, so they are compared only while a run is still to come.
    if sender and standing then return standing.task_id end
    if sender and sender == merge.sender then return task_id end
  end
  if merge.sent then Conflict.set_newest(tx, merge.tag, merge, (standing or call).task_id) end
end

local function join(tx, standing, call, message, is_from_sender)
  local is_due = standing and (standing.merge.deadline or NEVER) <= tx.now
  if is_due and not has_same_needs(tx, standing, call) then
    Call.untag(tx, standing.id, call.merge.tag)
    standing = nil
  end
  local task_id = newer_send(tx, call, standing, is_from_sender)
  if task_id then return task_id end
  if not standing then return set_delay(tx, call) end
  local replace = is_due and replace_message or replace_call
  replace(tx, standing, call, with_task_id(message, call.task_id, standing.task_id))
  return standing.task_id
end

-- Returns the task id of the call that the send has joined, or else prepares it to enter.
function Debounce.join(tx, standing, call, message, is_from_sender)
  local task_id = Memory.get(tx, 'joined:' .. call.id)
  if task_id then return task_id end
  task_id = join(tx, standing, call, message, is_from_sender)
  -- The send has had its effect, and a copy of it must not have that effect again.
  if task_id and is_from_sender then
    Memory.set(tx, 'joined:' .. call.id, task_id, call.copy_window)
  end
  return task_id
end

-- The sender has read the reply to this send, so it has sent no copy.
function Debounce.confirm(tx, id) Memory.forget(tx, 'joined:' .. id) end
