-- An item on its way through a pipeline. One call at a time stands for it, and has its `item`.
-- Each part of a split item travels in the same way; split.lua has what is special to parts.
--
-- Python gives each call's `item`:
--   step, stage  the call's position in the pipeline, both from 1
--   place        the id of the stage's limit
--   entrance     only on the first step of a part or of a join: the stage's buffer, or with no
--                buffer its place. Once the call has that, the upstream place is given up.
--   attempts     how often the step may be tried; `per_stage` if an attempt is the whole stage
--   wait         ms between attempts
--   timeout      ms for which each attempt may wait for its task's limits, once it has its place
--   allows_failures  only on a join: it fetches the errors of failed parts with the values
-- Each call passes on to the next:
--   id           under which the `items` hash keeps the item's messages
--   run, index   its run, and its position in the input; a part has `part` in their place
--   keys         its mutex and its tenant; see keys.lua
--   begun        one of its steps has run
--   failures     how many attempts have failed
--   entry        true once the message that began the stage is kept, for running the stage again.
--                With `per_stage` it is the record of that message's call.
-- While a call lasts:
--   is_entering  it has left its run's backlog, and waits for a first place
--   failure      the item's outcome, while this call tells the stage's `on_failure` of it
--   splitting    the key of the split for which it stores parts
--   joining      the key of the split whose values it fetches
--   counted      the state under which the run's statistics count it
--   staged       the step's report: what should follow, according to the process that ran it. It
--                takes effect when the call leaves, so that an item never has two calls at once.
local Item = ...
local Util = require('base.util')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Backlog = require('pipeline.backlog')
local Keys = require('pipeline.keys')
local Parts = require('pipeline.parts')
local Run = require('pipeline.run')
local Split = require('pipeline.split')

local ITEMS = 'items'

local function put(tx, item, field, value) tx:run('HSET', ITEMS, item.id .. ':' .. field, value) end

function Item.get(tx, item, field) return tx:run('HGET', ITEMS, item.id .. ':' .. field) end

local function take(tx, item, field)
  local value = Item.get(tx, item, field)
  if value then tx:run('HDEL', ITEMS, item.id .. ':' .. field) end
  return value
end

-- Returns nil for an item of `pipeline.s()`, which belongs to no run.
function Item.run_of(tx, item)
  local id = item.run or (item.part and item.part.run)
  return id and Run.find(tx, id)
end

-- Moves the item to another of its stage's counts, or with no `state` takes it out of them.
local function count_as(tx, item, state)
  local run = item.counted ~= state and Item.run_of(tx, item)
  if not run then return end
  if item.counted then Run.count(tx, run, item.stage, item.counted, -1) end
  if state then Run.count(tx, run, item.stage, state, 1) end
  item.counted = state
end

local function on_entered(tx, item)
  local run = item.is_entering and Item.run_of(tx, item)
  item.is_entering = nil
  if run then Backlog.on_entered(tx, run) end
end

-- The call was granted a place in a stage or a buffer (a need with `place`).
function Item.on_place(tx, call, need)
  local item = call.item
  if not item then return end
  if item.place == need.id then
    on_entered(tx, item)
    if call.fair and call.fair.is_of_run then call.fair = nil end
    if item.timeout and not call.give_up then
      Timer.set(tx, call, 'give_up', tx.now + item.timeout)
    end
  end
  local part = item.part
  if part and part.is_entering and (item.entrance or item.place) == need.id then
    Split.on_entered(tx, call)
  end
end

-- The call has come into another state.
function Item.on_move(tx, call)
  local state = call.state
  count_as(tx, call.item, (state == 'running' or state == 'snoozed') and state or 'waiting')
  if call.item.part then Parts.track(tx, call) end
end

-- Whether the call did its work, so that the death of its worker need not fail or repeat it.
function Item.has_finished(call) return call.item.staged ~= nil end

-- The outcome of an item that must not go on, or else nil. `holder` is its call or its split.
function Item.cancellation(tx, run, keys, holder)
  if Keys.is_superseded(tx, keys, holder) then return Keys.dropped(run, keys, 'superseded') end
  return run and run.stopped == 'all' and {state = 'cancelled'} or nil
end

function Item.may_try_again(tx, call)
  local item, run = call.item, Item.run_of(tx, call.item)
  if call.revoked or Item.cancellation(tx, run, item.keys, call) then return false end
  return (item.failures or 0) + 1 < (item.attempts or 1)
end

-- `report` is one of {call}, {succeeded}, {error} and {split}, with `skipped` if this stage was
-- skipped. `message` is that of the call, and `payload` is the item's value or error.
function Item.keep_report(tx, call, report, message, payload)
  local item = call.item
  item.id, item.staged = item.id or call.id, report
  if message ~= '' then put(tx, item, 'message', message) end
  if payload ~= '' then put(tx, item, 'payload', payload) end
  Call.touch(tx, call)
end

local function add_tag(call, tag)
  call.tags = call.tags or {}
  for _, known in ipairs(call.tags) do
    if known == tag then return end
  end
  table.insert(call.tags, tag)
end

local function holds_place(holder, id)
  local need = holder and id and Call.need_of(holder, id)
  return need and need.held == 'active'
end

-- Enters a call of an item that belongs to `run`, if any. The run's tag lets a cancel find it. It
-- takes places over from its `predecessor`, and a join from its `split` as well.
function Item.enter(tx, run, call, message, predecessor, split)
  local item, keys = call.item, call.item.keys
  if run then
    add_tag(call, run.tag)
    Run.note_route(run, item.stage, call.route)
  end
  if keys then
    call.fair = call.fair or keys.fair
    if item.part then Keys.rename_mutex(keys, call)
    else Keys.add_places(keys, call.needs, item.stage) end
    if Keys.needs_tag(keys, call) then add_tag(call, keys.tag) end
  end
  if split then Permits.carry_over(tx, split, call) end
  if item.timeout and not holds_place(predecessor, item.place) then call.timeout = nil end
  Arrival.enter(tx, call, message, predecessor)
end

-- The record with which to run the call again. The item is inside its stage by now, so it keeps
-- its places and no longer needs those that it passed through on the way in.
local function record_to_repeat(call)
  local needs, item = {}, call.item
  for _, need in ipairs(call.needs) do
    if not (need.until_held or need.bound) then
      needs[#needs + 1] = {
        id = need.id, family = need.family, size = need.size, cost = need.cost, per = need.per,
        burst = need.burst, min_rate = need.min_rate, per_call = need.per_call,
        place = need.place, carry = need.place, per_group = need.per_group, summed = need.summed,
        key = need.key, ordered = need.ordered,
      }
    end
  end
  return {
    name = call.name, task_id = call.task_id, route = call.route, priority = call.priority,
    needs = needs, per_worker = call.per_worker, tags = call.tags, acks_late = call.acks_late,
    timeout = item.timeout, timeout_fate = call.timeout_fate, unplanned = call.unplanned,
    fair = call.fair, batch = call.batch, sent = call.sent, sender = call.sender,
    conflict = call.conflict ~= 'skip' and call.conflict or nil,
    item = {
      step = item.step, stage = item.stage, place = item.place, attempts = item.attempts,
      per_stage = item.per_stage, wait = item.wait, timeout = item.timeout,
    },
  }
end

-- Makes `successor` the call that stands for the item.
local function follow(tx, call, successor, message, failures)
  local item, next_item = call.item, successor.item
  next_item.id, next_item.run, next_item.index = item.id, item.run, item.index
  next_item.part, next_item.keys = item.part, item.keys
  next_item.begun, next_item.failures = true, failures
  if next_item.stage == item.stage then next_item.entry = item.entry
  elseif item.entry then take(tx, item, 'entry') end
  if next_item.step == item.step then next_item.joining, item.joining = item.joining, nil end
  Item.enter(tx, Item.run_of(tx, item), successor, message, call)
end

-- Keeps the message that began the stage, for another attempt and for `retry_failed`. The call
-- that fetches the parts' values is not kept: the task that gets those values begins the stage.
local function remember_entry(tx, call)
  local item = call.item
  if item.entry or item.joining or not (item.run or item.part or item.per_stage) then return end
  item.entry = item.per_stage and record_to_repeat(call) or true
  put(tx, item, 'entry', Call.message(tx, call.id))
end

local function try_again(tx, call)
  local item = call.item
  local again, message = record_to_repeat(call), nil
  if item.per_stage then
    again, message = Util.copy(item.entry), Item.get(tx, item, 'entry')
  end
  -- As with Celery's own retry, the same step goes on with its keys, unless it is superseded.
  again.retry = again.item.step == item.step or nil
  again.id, again.delay = item.id .. '.' .. tx:next_number(), item.wait
  follow(tx, call, again, message or Call.message(tx, call.id), (item.failures or 0) + 1)
end

local function finish(tx, call, outcome, payload)
  local item = call.item
  local run, entry = Item.run_of(tx, item), item.entry and take(tx, item, 'entry')
  if not run then return end
  outcome.stage = outcome.stage or item.stage
  if item.part then return Split.end_part(tx, call, outcome, payload, entry) end
  -- If the parts' values could not be fetched, they stay for `retry_failed`.
  if outcome.state == 'failed' then outcome.split, item.joining = item.joining, nil end
  Run.record(tx, run, item.index, outcome, payload, entry, item.keys)
  Run.complete(tx, run)
end

-- The item has failed for good. If its stage has `on_failure`, it ends only after a call of that.
local function fail(tx, run, call, outcome, payload)
  local item, notice, message = call.item
  if run then notice, message = Run.callback(tx, run, 'failure' .. item.stage) end
  if not notice then return finish(tx, call, outcome, payload) end
  if payload then put(tx, item, 'error', payload) end
  notice.item.step, notice.item.failure = item.step, outcome
  follow(tx, call, notice, message)
end

local function on_failure(tx, call, fate, failure, payload)
  local item = call.item
  local report, run = item.staged, Item.run_of(tx, item)
  local is_revoked = fate == 'revoked' or (failure and failure.type == 'TaskRevokedError')
  if Keys.is_superseded(tx, item.keys, call) and run then
    return finish(tx, call, Keys.dropped(run, item.keys, 'superseded'))
  elseif run and run.stopped and is_revoked and not report then
    return finish(tx, call, {state = 'cancelled'})
  end
  remember_entry(tx, call)
  local may_pass_next_time = fate == 'lost' or fate == 'timed_out' or (failure and not is_revoked)
  -- Outside a run, the outcome is in Celery's result backend. Celery has failed the chain there
  -- already, unless the task's own process reported the error to the store first.
  local can_still_succeed = report or run
  if can_still_succeed and may_pass_next_time and Item.may_try_again(tx, call) then
    return try_again(tx, call)
  end
  fail(tx, run, call, {
    state = 'failed', error = failure, fate = fate, limit = call.fate_limit, size = call.fate_size,
    name = call.name, task_id = call.task_id, deliveries = call.deliveries, problem = call.problem,
  }, payload)
end

-- Counts the stages that an item or a part skips, on its way to the stage `to` or to its end.
local function count_skipped(tx, run, item, report, to)
  for number = item.stage + (report.skipped and 0 or 1), (to or #run.stages + 1) - 1 do
    local of_parts = run.stages[number].of_parts
    if item.part and not of_parts then return end
    Run.count(tx, run, number, of_parts and not item.part and 'items_skipped' or 'skipped', 1)
  end
end

-- The call is over, and still holds its permits. Either the store dropped it, and `fate` says why,
-- or it left its worker, and `error` is that worker's description of its failure, if any.
function Item.on_end(tx, call, fate, error)
  local item = call.item
  local report, run = item.staged or {}, Item.run_of(tx, item)
  item.id = item.id or call.id
  count_as(tx, item, nil)
  on_entered(tx, item)
  if item.part then Parts.forget(tx, call.id) end
  if item.part and item.part.is_entering then Split.on_entered(tx, call) end
  local has_message = report.call or report.split
  local message = has_message and take(tx, item, 'message')
  local payload = item.staged and not has_message and take(tx, item, 'payload')
  local successor = report.call and report.call.item
  local cancellation = successor and Item.cancellation(tx, run, item.keys, call)
  if run and not item.failure and (successor or report.succeeded) then
    count_skipped(tx, run, item, report, successor and successor.stage)
  end

  if item.failure then
    finish(tx, call, item.failure, take(tx, item, 'error'))
  elseif report.succeeded then
    finish(tx, call, {state = 'succeeded'}, payload)
  elseif report.split then
    if item.entry then take(tx, item, 'entry') end
    if run then Split.open(tx, run, call, report.split, message) end
  elseif not successor then
    on_failure(tx, call, fate, report.error or (error and cjson.decode(error)), payload)
  elseif cancellation then
    cancellation.stage = successor.stage
    finish(tx, call, cancellation)
  else
    local stays = successor.stage == item.stage
    if stays then remember_entry(tx, call) end
    local is_same_attempt = successor.step == item.step or (stays and item.per_stage)
    follow(tx, call, report.call, message, is_same_attempt and item.failures or nil)
  end
  -- Parts are no longer needed once they are joined, or if storing them did not finish.
  local unneeded = item.joining or item.splitting
  if unneeded and run then Split.delete(tx, run, unneeded) end
  call.item = nil
end
