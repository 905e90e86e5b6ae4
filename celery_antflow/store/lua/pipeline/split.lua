-- An item that a stage has split into parts, from then until the parts' values are joined.
--
-- The parts wait in a queue. One at a time is *entering*, and stands in the next stage's line;
-- once that part has a place, the next one enters. So no script's work grows with their number.
-- Meanwhile no call stands for the item, and the split itself holds the item's places: the one in
-- the splitting stage until the last part has left it, and reserved ones until the join.
--
-- A split's record:
--   key, index, stage  its name within the run; the item's index; the stage that split the item
--   count              how many parts there are
--   queued, entered    how many are in the queue, and how many of those have entered
--   unended            how many of the queue's parts have not ended
--   waiting, failures  by stage: how many parts are still queued, and how many have failed
--   failed, failure    how many have failed in all, and the outcome of the one that comes first
--   needs, place       the item's places, and the id of the one that it keeps only for its queue
--   keys               the item's mutex and tenant; see keys.lua
--   join               the record of the call that fetches the values
--   entering           the position in the queue of the part that is entering
--   cancelled          the stage at which a part was first cancelled
--   is_open            its parts are under way: all are stored, and not all have ended
--
-- Fields of the run's items, where n is `<key>.<number>`:
--   split:<key>, join:<key>, error:<key>  the record, the join's message, the first failure's error
--   call:n, resume:n                      the record and the message of the nth part in the queue
--   failure:n, entry:n                    the nth failure, and the message that began its stage
--   value:n                               the value of part n
-- If the join `allows_failures`, a failed part n has its error in value:n, and a failure:n.
--
-- A part's call has `item.part` in place of `item.run`:
--   run, split, number  the run's id, the split's key, and its position in the item's list
--   position, stage     its position in the queue, and the stage at which it left the queue
--   is_entering         it is the split's entering part
local Split = ...
local Util = require('base.util')
local Call = require('core.call')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Backlog = require('pipeline.backlog')
local Item = require('pipeline.item')
local Keys = require('pipeline.keys')
local Run = require('pipeline.run')

local add = Util.add
local PART_FIELDS = {'call', 'resume', 'failure', 'entry', 'value'}
local PARTS_DELETED_AT_ONCE = 20

function Split.nth(key, number) return key .. '.' .. string.format('%d', number) end

-- The id under which the split holds its places.
local function holder_id(run_id, key) return 'split:' .. key .. ':' .. run_id end

function Split.find(tx, run, key)
  local id = holder_id(run.id, key)
  tx.splits, tx.changed_splits = tx.splits or {}, tx.changed_splits or {}
  if tx.splits[id] == nil then
    local stored = Run.get(tx, run, 'split', key)
    tx.splits[id] = stored and cjson.decode(stored) or false
  end
  return tx.splits[id] or nil
end

local function touch(tx, split) tx.changed_splits[split.id] = split end

local function feed_soon(tx, split)
  touch(tx, split)
  Run.defer(tx, Split.feed, split)
end

-- Returns the split of the item for which `call` is storing parts. It is not open yet.
function Split.prepare(tx, run, call, count)
  local item = call.item
  if item.splitting then return Split.find(tx, run, item.splitting) end
  item.splitting = Split.nth(tx:next_number(), item.index)
  Call.touch(tx, call)
  local split = {
    id = holder_id(run.id, item.splitting), run = run.id, key = item.splitting, count = count,
    index = item.index, stage = item.stage, name = call.name, task_id = call.task_id,
    keys = item.keys,
  }
  tx.splits, tx.changed_splits = tx.splits or {}, tx.changed_splits or {}
  tx.splits[split.id] = split
  touch(tx, split)
  return split
end

-- Puts the part `number` at a `position` of the queue.
function Split.queue(tx, run, split, position, number, call, message)
  call.item.part = {
    run = run.id, split = split.key, number = number, position = position, stage = call.item.stage,
  }
  call.item.queued = math.floor(tx.now)
  Run.set(tx, run, 'call', Split.nth(split.key, position), cjson.encode(call))
  Run.set(tx, run, 'resume', Split.nth(split.key, position), message)
end

-- Deletes the fields of the first `count` parts.
function Split.delete_parts(tx, run_id, key, count)
  local run = Run.find(tx, run_id)
  while run and count > 0 do
    if not tx:spend() then return Timer.resume(tx, 'delete_parts', run_id, key, count) end
    local fields = {}
    for number = math.max(count - PARTS_DELETED_AT_ONCE, 0) + 1, count do
      for _, field in ipairs(PART_FIELDS) do
        fields[#fields + 1] = field .. ':' .. Split.nth(key, number)
      end
    end
    tx:run('HDEL', Run.key(run, 'run-items'), unpack(fields))
    count = count - PARTS_DELETED_AT_ONCE
  end
end

function Split.delete(tx, run, key)
  local split = Split.find(tx, run, key)
  tx.splits[split.id], tx.changed_splits[split.id] = false, nil
  for _, field in ipairs({'split', 'join', 'error'}) do Run.set(tx, run, field, key, nil) end
  Split.delete_parts(tx, run.id, key, split.count)
end

-- Returns a need for the same place as `need`, with these other `fields`.
local function place_like(need, fields)
  fields.id, fields.family, fields.size, fields.place = need.id, need.family, need.size, true
  fields.ordered = need.ordered
  return fields
end

-- Enters the call that fetches the values. `last` is the call whose end has made that possible.
local function enter_join(tx, run, split, last)
  local call = Util.copy(split.join)
  local item = call.item
  call.id = call.id .. '.' .. tx:next_number()
  item.run, item.index, item.begun, item.joining = run.id, split.index, true, split.key
  item.keys = split.keys
  local upstream = item.entrance and last and last.needs and Call.need_of(last, last.item.place)
  if upstream then
    -- Like any item, it keeps an upstream place until the joining stage has room. Otherwise a slow
    -- join would not hold the stages before it back.
    table.insert(call.needs, 1, place_like(upstream, {carry = true, until_held = item.entrance}))
  end
  Item.enter(tx, run, call, Run.get(tx, run, 'join', split.key), upstream and last or split, split)
end

-- Every part has ended: the item goes on to the join, or it ends.
local function conclude(tx, run, split, last)
  -- With no parts, the call that has split the item may still have its mutex.
  local outcome = Item.cancellation(tx, run, split.keys, split.count == 0 and last or split)
    or split.cancelled and {state = 'cancelled'}
  if outcome then outcome.stage = split.cancelled or split.join.item.stage end
  outcome = outcome or split.failure
  Run.count(tx, run, split.stage, 'in_parts', -1)
  if not outcome then enter_join(tx, run, split, last) end
  Permits.release_all(tx, split)
  split.is_open = nil
  touch(tx, split)
  if not outcome then return end

  outcome.split_stage = split.stage
  if outcome.state == 'failed' then
    outcome.split, outcome.failed_parts = split.key, split.failed
    Run.record(tx, run, split.index, outcome, Run.get(tx, run, 'error', split.key), nil, split.keys)
  else
    Split.delete(tx, run, split.key)
    Run.record(tx, run, split.index, outcome, nil, nil, split.keys)
  end
  Run.complete(tx, run)
end

-- The part has left the splitting stage, or has ended before it could.
function Split.on_entered(tx, call)
  local part = call.item.part
  if not part.is_entering then return end
  local split = Split.find(tx, Run.find(tx, part.run), part.split)
  part.is_entering, split.entering = nil, nil
  -- The split takes over any reserved places that the part waited for on its behalf.
  for _, need in ipairs(split.needs) do need.carry = need.held ~= 'active' or nil end
  Permits.carry_over(tx, call, split)
  feed_soon(tx, split)
end

local function enter_next_part(tx, run, split, predecessor)
  split.entered = split.entered + 1
  local nth = Split.nth(split.key, split.entered)
  local call, message = cjson.decode(Run.get(tx, run, 'call', nth)), Run.get(tx, run, 'resume', nth)
  for _, field in ipairs({'call', 'failure', 'entry'}) do Run.set(tx, run, field, nth, nil) end
  local item = call.item
  add(split.waiting, tostring(item.stage), -1)
  Backlog.deduct_time_queued(tx, call)
  -- If this script has done its share of work, the part enters as snoozed and a later script wakes
  -- it.
  if not (predecessor or tx:spend()) then call.delay = call.delay or 0 end

  -- A split that is retried has lost its reserved places. This part waits for them on its behalf,
  -- and hands them over in `on_entered`.
  for i = #split.needs, 1, -1 do
    local need = split.needs[i]
    if need.held ~= 'active' then
      table.insert(call.needs, 1, place_like(need, {until_held = split.id}))
    end
  end
  split.entering, item.part.is_entering = split.entered, true
  item.begun, item.counted, item.keys = true, 'waiting', split.keys
  touch(tx, split)
  Item.enter(tx, run, call, message, predecessor)
  -- The first part inherits the places that were reserved for it, so no grant says that it is in.
  if call.item and Call.need_of(call, item.place).held == 'active' then
    Split.on_entered(tx, call)
  end
end

local function cancel_queue(tx, run, split)
  for stage, count in pairs(split.waiting) do
    Run.count(tx, run, tonumber(stage), 'waiting', -count)
    Run.count(tx, run, tonumber(stage), 'cancelled', count)
    split.cancelled, split.unended = split.cancelled or tonumber(stage), split.unended - count
  end
  split.waiting, split.entered = {}, split.queued
end

-- Lets the next part in. Once the queue is empty, frees the item's place in the splitting stage.
function Split.feed(tx, split)
  if split.entering or not split.is_open then return end
  local run = Run.find(tx, split.run)
  touch(tx, split)
  if Item.cancellation(tx, run, split.keys, split) then cancel_queue(tx, run, split) end
  if split.entered < split.queued then return enter_next_part(tx, run, split) end
  if split.place then Permits.release(tx, split, table.remove(split.needs)) end
  split.place = nil
  if split.unended == 0 then conclude(tx, run, split) end
end

local function start_queue(tx, run, split, length, waiting)
  split.queued, split.unended, split.entered, split.waiting = length, length, 0, waiting
  split.failures, split.failed, split.failure, split.is_open = {}, nil, nil, true
  Run.count(tx, run, split.stage, 'in_parts', 1)
  for stage, count in pairs(waiting) do Run.count(tx, run, tonumber(stage), 'waiting', count) end
  feed_soon(tx, split)
end

-- Under `fair`, the item gives up its place in the splitting stage at once, and keeps its `room`.
local function add_own_places(split)
  local keys, needs = split.keys, split.needs
  if keys.room then
    table.remove(needs)
    split.place = nil
  end
  if keys.last_split == split.stage then
    Keys.add_places({mutex = keys.mutex}, needs)
    needs[#needs + 1], split.place = Util.copy(keys.room), keys.room.id
  else
    Keys.add_places(keys, needs, split.stage)
  end
end

-- `call` has stored the parts, and is leaving. `opening` has count, join and needs: the places that
-- the item keeps, with the one in the splitting stage last.
function Split.open(tx, run, call, opening, join_message)
  local split = Split.prepare(tx, run, call, opening.count)
  call.item.splitting = nil
  split.join, split.needs, split.place = opening.join, opening.needs, call.item.place
  if split.keys then add_own_places(split) end
  split.since, split.rank = math.floor(tx.now), call.rank
  Run.set(tx, run, 'join', split.key, join_message)
  local first_stage = tostring(split.stage + 1)
  start_queue(tx, run, split, split.count, split.count > 0 and {[first_stage] = split.count} or {})

  local has_no_parts = split.count == 0
  for _, need in ipairs(split.needs) do need.cost, need.carry = 1, true end
  -- With no parts to do so, the call itself keeps the upstream place for a join that has to wait.
  if not (has_no_parts and split.join.item.entrance) then Permits.carry_over(tx, call, split) end
  if has_no_parts then conclude(tx, run, split, call)
  elseif not Item.cancellation(tx, run, split.keys, split) then
    enter_next_part(tx, run, split, call)
  end
end

-- Starts the failed parts again. `Split.queue` has put the nth failure at position n.
function Split.reopen(tx, run, split)
  for stage, count in pairs(split.failures) do
    Run.count(tx, run, tonumber(stage), 'failed', -count)
  end
  if split.place then table.remove(split.needs) end
  for _, need in ipairs(split.needs) do need.held = nil end
  split.place = nil
  start_queue(tx, run, split, split.failed or 0, split.failures)
end

local function note_failure(tx, run, split, number, outcome, payload, entry)
  add(split, 'failed', 1)
  add(split.failures, tostring(outcome.stage), 1)
  local nth = Split.nth(split.key, split.failed)
  Run.set(tx, run, 'failure', nth, cjson.encode({part = number, stage = outcome.stage}))
  Run.set(tx, run, 'entry', nth, entry)
  if split.failure and split.failure.part < number then return end
  split.failure, outcome.part = outcome, number
  Run.set(tx, run, 'error', split.key, payload)
end

-- `call` was the last call of its part, and still holds its places. `entry` is the message that
-- began the stage in which it failed.
function Split.end_part(tx, call, outcome, payload, entry)
  local part = call.item.part
  local run = Run.find(tx, part.run)
  local split = Split.find(tx, run, part.split)
  Run.set(tx, run, 'resume', Split.nth(split.key, part.position), nil)
  if outcome.state == 'succeeded' then
    Run.set(tx, run, 'value', Split.nth(split.key, part.number), payload)
    Run.count(tx, run, split.join.item.stage - 1, 'parts_done', 1)
  else
    Run.count(tx, run, outcome.stage, outcome.state, 1)
    if outcome.state == 'cancelled' then split.cancelled = split.cancelled or outcome.stage
    elseif split.join.item.allows_failures then
      outcome.part = part.number
      Run.set(tx, run, 'value', Split.nth(split.key, part.number), payload)
      Run.set(tx, run, 'failure', Split.nth(split.key, part.number), cjson.encode(outcome))
    else note_failure(tx, run, split, part.number, outcome, payload, entry) end
  end
  split.unended = split.unended - 1
  touch(tx, split)
  if split.unended == 0 then conclude(tx, run, split, call) end
end

-- Ends a part whose call has vanished. `item` is its last known state. Only the part's first
-- message is left, so `retry_failed` starts it from there.
function Split.lose_part(tx, item)
  local part = item.part
  local run = Run.find(tx, part.run)
  local split = run and Split.find(tx, run, part.split)
  if not split then return end
  Run.count(tx, run, item.stage, item.counted, -1)
  if split.entering == part.position then
    split.entering = nil
    feed_soon(tx, split)
  end
  local outcome = {state = 'failed', stage = part.stage, fate = 'lost', name = split.name}
  if run.stopped == 'all' then outcome = {state = 'cancelled', stage = item.stage} end
  local first_message = Run.get(tx, run, 'resume', Split.nth(split.key, part.position))
  Split.end_part(tx, {item = item}, outcome, nil, first_message)
end

-- The open split that holds its places under this id.
function Split.find_holder(tx, id)
  local key, run_id = id:match('^split:([^:]*):(.*)$')
  local run = key and Run.find(tx, run_id)
  local split = run and Split.find(tx, run, key)
  return split and split.is_open and split or nil
end

-- For operators: the split with this holder's id, in the form in which they see calls.
function Split.describe(tx, id)
  local split = Split.find_holder(tx, id)
  if not split then return nil end
  local holds = {}
  for _, need in ipairs(split.needs) do
    if need.held == 'active' then holds[#holds + 1] = need.id end
  end
  return {
    id = id, task_id = split.task_id, name = split.name, state = 'split', since = split.since,
    rank = split.rank, holds = holds, parts = split.count, unended = split.unended,
  }
end

function Split.save_all(tx)
  for _, split in pairs(tx.changed_splits) do
    Run.set(tx, Run.find(tx, split.run), 'split', split.key, cjson.encode(split))
  end
end
