-- An item on its way through a pipeline. One call at a time stands for it, and has its `item`.
--
-- As entered: step, stage (both from 1), place (the id of the stage's limit), attempts,
--   per_stage (they repeat the whole stage), wait (ms between them), patience (of each).
-- Passed from call to call: id, run, index, begun, failures, entry (the stage's first record).
-- `staged` is what the pool process said should follow. It takes effect when the call leaves.

local ITEMS = PREFIX .. 'items'

local function put(item, field, value) command('HSET', ITEMS, item.id .. ':' .. field, value) end

local function take(item, field)
  local value = command('HGET', ITEMS, item.id .. ':' .. field)
  if value then command('HDEL', ITEMS, item.id .. ':' .. field) end
  return value
end

local function run_of(item) return item.run and Run.find(item.run) end

local function recount(item, state)
  local run = item.counted ~= state and run_of(item)
  if not run then return end
  if item.counted then Run.count(run, item.stage, item.counted, -1) end
  if state then Run.count(run, item.stage, state, 1) end
  item.counted = state
end

local function pass_turn(item)
  local run = item.turn and run_of(item)
  item.turn = nil
  if run then Run.pass_turn(run) end
end

-- The call was granted a place (a need with `keep`).
function Item.on_place(call, need)
  if call.item and call.item.place == need.id then pass_turn(call.item) end
end

-- The call's record has changed, and is about to be written.
function Item.on_save(call)
  local state = call.state
  recount(call.item, (state == 'running' or state == 'snoozed') and state or 'waiting')
end

-- Whether the call did its work, so that the death of its worker need not fail or repeat it.
function Item.has_finished(call) return call.item.staged ~= nil end

function Item.may_try_again(call)
  local item, run = call.item, run_of(call.item)
  if call.revoked or (run and run.stopped == 'all') then return false end
  return (item.failures or 0) + 1 < (item.attempts or 1)
end

-- `staged` is one of {call}, {succeeded} and {error}.
function Item.stage(call, staged, message, payload)
  local item = call.item
  item.id, item.staged = item.id or call.id, staged
  if message ~= '' then put(item, 'message', message) end
  if payload ~= '' then put(item, 'payload', payload) end
  Call.touch(call)
end

-- The record with which to run the call again, from inside its stage.
local function record_to_repeat(call)
  local needs, item = {}, call.item
  for _, need in ipairs(call.needs) do
    if not (need.until_held or need.bound) then
      needs[#needs + 1] = {
        id = need.id, family = need.family, size = need.size, cost = need.cost, per = need.per,
        burst = need.burst, keep = need.keep, carry = need.keep,
      }
    end
  end
  return {
    name = call.name, task_id = call.task_id, route = call.route, priority = call.priority,
    needs = needs, per_worker = call.per_worker, tags = call.tags, late = call.late,
    patience = item.patience, impatient = call.impatient, unplanned = call.unplanned,
    item = {
      step = item.step, stage = item.stage, place = item.place, attempts = item.attempts,
      per_stage = item.per_stage, wait = item.wait, patience = item.patience,
    },
  }
end

local function follow(call, item, successor, message, failures)
  local next_item, run = successor.item, run_of(item)
  next_item.id, next_item.run, next_item.index, next_item.begun = item.id, item.run, item.index, true
  next_item.failures = failures
  if next_item.stage == item.stage then next_item.entry = item.entry
  elseif item.entry then take(item, 'entry') end
  if run then
    successor.tags = successor.tags or {}
    if successor.tags[#successor.tags] ~= run.tag then table.insert(successor.tags, run.tag) end
    Run.note_route(run, next_item.stage, successor.route)
  end
  Call.enter(successor, message, call)
end

-- Keeps what begins the stage, for another attempt and for `retry_failed`.
local function remember_entry(call, item)
  if item.entry or not (item.run or item.per_stage) then return end
  item.entry = item.per_stage and record_to_repeat(call) or true
  put(item, 'entry', Call.message(call.id))
end

local function try_again(call, item)
  local again, message = record_to_repeat(call), nil
  if item.per_stage then
    again, message = decode(encode(item.entry)), command('HGET', ITEMS, item.id .. ':entry')
  end
  again.id, again.delay = item.id .. '.' .. Store.next_number(), item.wait
  follow(call, item, again, message or Call.message(call.id), (item.failures or 0) + 1)
end

local function finish(item, outcome, payload)
  local run, entry = run_of(item), item.entry and take(item, 'entry')
  if not run then return end
  outcome.stage = outcome.stage or item.stage
  Run.record(run, item.index, outcome, payload, entry)
  Run.complete(run)
end

local function on_failure(call, item, fate, failure, payload)
  local staged, run = item.staged, run_of(item)
  local is_revoked = fate == 'revoked' or (failure and failure.type == 'TaskRevokedError')
  if run and run.stopped and is_revoked and not staged then
    return finish(item, {state = 'cancelled'})
  end
  remember_entry(call, item)
  -- Outside a run, Celery has failed the chain already, unless the pool process held that back.
  local may_recur = fate == 'lost' or fate == 'timed_out' or (failure and not is_revoked)
  if (staged or run) and may_recur and Item.may_try_again(call) then return try_again(call, item) end
  finish(item, {
    state = 'failed', error = failure, fate = fate, limit = call.fate_limit, size = call.fate_size,
    name = call.name,
  }, payload)
end

-- The call is over, and still holds its permits. It was dropped with `fate`, or it left, with the
-- worker's account of its `error` if it failed.
function Item.on_end(call, fate, error)
  local item = call.item
  local staged, run = item.staged or {}, run_of(item)
  item.id = item.id or call.id
  recount(item, nil)
  pass_turn(item)
  local message = staged.call and take(item, 'message')
  local payload = item.staged and not staged.call and take(item, 'payload')
  local successor = staged.call and staged.call.item

  if staged.succeeded then
    finish(item, {state = 'succeeded'}, payload)
  elseif not successor then
    on_failure(call, item, fate, staged.error or (error and decode(error)), payload)
  elseif run and run.stopped == 'all' then
    finish(item, {state = 'cancelled', stage = successor.stage})
  else
    local stays = successor.stage == item.stage
    if stays then remember_entry(call, item) end
    local keeps_count = successor.step == item.step or (stays and item.per_stage)
    follow(call, item, staged.call, message, keeps_count and item.failures or nil)
  end
  call.item = nil
end

-- A timer set with `Timer.at('item', argument, due)` is due.
function Item.on_timer(argument)
  local chore, rest = argument:match('^(%a+):(.*)$')
  local id, after = rest, nil
  if chore == 'sweep' then id, after = unpack(decode(rest)) end
  local run = Run.find(id)
  if not run then return end
  if chore == 'sweep' then Run.sweep(run, after) else Run.feed_soon(run) end
end
