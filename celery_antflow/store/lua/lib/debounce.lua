-- A debounced call sleeps on its `wake` timer. A send that joins it sets that timer again, and
-- replaces all of the call but its ids.

-- Makes the call sleep for the debounce, or for its countdown if that is longer.
local function set_delay(call, deadline)
  local countdown = call.delay or 0
  local delay = math.max(call.merge.wait, countdown)
  deadline = deadline or call.merge.max_wait and math.ceil(now + math.max(call.merge.max_wait, delay))
  call.merge.deadline, call.delay = deadline, math.min(delay, (deadline or NEVER) - now)
  -- Patience counts from the end of the delay, but an expiry is a fixed moment.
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

local function has_same_needs(one, other)
  return Routes.queue(one.route) == Routes.queue(other.route)
    and needs_text(one.needs) == needs_text(other.needs)
    and needs_text(one.per_worker) == needs_text(other.per_worker)
end

local function replace_call(standing, call, message)
  local new = decode(encode(call))
  new.id, new.task_id, new.told = standing.id, standing.task_id, standing.told
  new.copy_window, new.copied, new.joins = standing.copy_window, standing.copied, standing.joins
  new.merge.made, new.merged = standing.merge.made, true
  -- The first tag is that of the task id.
  new.tags[1], new.tags[#new.tags + 1] = standing.tags[1], new.merge.tag
  set_delay(new, standing.merge.deadline)
  standing.copy_window = nil
  Call.remove(standing)
  Call.enter(new, message)
end

-- The call keeps its place, or a steady stream of sends would keep it from ever starting.
local function replace_message(standing, call, message)
  command('HSET', PREFIX .. 'messages', standing.id, message)
  standing.merged, standing.fair = true, standing.fair and call.fair or standing.fair
  if standing.timeout_fate ~= 'expired' and call.timeout_fate ~= 'expired' then return end
  standing.timeout_fate = call.timeout_fate
  Timer.cancel(standing, 'give_up')
  if call.timeout then Timer.set(standing, 'give_up', (call.delay or 0) + call.timeout) end
end

-- Messages from the broker can come in any order, and an older one must not undo a newer one.
-- Returns the task id of a send that is known to be newer than this one.
local function newer_send(call, standing, is_from_sender)
  local merge = call.merge
  if not is_from_sender then
    local sender, task_id = Conflict.newer_than(merge.tag, merge)
    -- Two senders' clocks may differ, so they are compared only while a run is still to come.
    if sender and standing then return standing.task_id end
    if sender and sender == merge.sender then return task_id end
  end
  if merge.sent then Conflict.set_newest(merge.tag, merge, (standing or call).task_id) end
end

-- Returns the task id of the call that the send has joined, or else prepares it to enter.
function Debounce.join(standing, call, message, is_from_sender)
  local is_due = standing and (standing.merge.deadline or NEVER) <= now
  if is_due and not has_same_needs(standing, call) then
    Merge.close(call.merge.tag, standing.id)
    standing = nil
  end
  local task_id = newer_send(call, standing, is_from_sender)
  if task_id then return task_id end
  if not standing then return set_delay(call) end

  add(standing, 'joins', 1)
  Call.touch(standing)
  local replace = is_due and replace_message or replace_call
  replace(standing, call, with_task_id(message, call.task_id, standing.task_id))
  return standing.task_id
end
