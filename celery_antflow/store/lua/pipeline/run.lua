-- A pipeline's run: its counts, and the outcomes of its items.
--
-- The client that opens a run gives:
--   pipeline, tag  the pipeline's name; the tag by which a cancel finds the run's calls
--   stages         for each: name, and `of_parts` or `implicit` (see pipeline/results.py)
--   keep           ms for which the run is kept after its last item has ended
--   streamed       a client reads each result as it comes
--   held           no item starts until all are stored, as with `submit`
-- The store adds:
--   total, succeeded, failed, cancelled   numbers of items; each of `stages` has its own counts
--   unplaced       how many items have no place yet
--   sealed         all of the input is stored
--   attended       until then: when the client counts as gone, unless it is heard from again
--   retrying       until when a client may be putting more failed items back
--   entering       the next item of its backlog waits for one that is entering
--   has_mutexes    `run-mutexes` has the tags of the mutexes in its backlog; see backlog.lua
--   endings        how many outcomes have been recorded; each outcome's `number` comes from it
--   completed      `on_complete` has been called since the run last became done
--   news           the id of the entry in `run-news`, from which a client waits for the next change
--   active         it is listed as having items in flight
--   expires        when a run that has none is deleted
--   stopped        'all' once the run is cancelled; 'unbegun' if items that have begun may finish
local Run = ...
local Records = require('base.records')
local Util = require('base.util')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Timer = require('core.timer')
local Conflict = require('policies.conflict')
local Backlog = require('pipeline.backlog')
local Keys = require('pipeline.keys')
local Split = require('pipeline.split')
local Routes = require('workers.routes')

local add = Util.add
local RUN_KEYS = {'run-items', 'run-backlog', 'run-mutexes', 'run-ended', 'run-failed', 'run-news'}
local ACTIVE, IDLE = 'runs', 'idle-runs'
local UNSEALED_LIFE = 86400000

function Run.key(run, name) return name .. ':' .. run.id end

function Run.find(tx, id)
  local run = Records.find(tx, 'run:', id)
  return run and (run.expires or Util.NEVER) > tx.now and run or nil
end

function Run.touch(tx, run) Records.touch(tx, 'run:', run.id) end

function Run.open(tx, run)
  -- A run of this id may have expired, and not have been deleted yet.
  if Records.find(tx, 'run:', run.id) then Run.discard(tx, run) end
  run.started = math.floor(tx.now)
  return Records.put(tx, 'run:', run)
end

function Run.discard(tx, run)
  for _, name in ipairs(RUN_KEYS) do tx:run('UNLINK', Run.key(run, name)) end
  tx:run('ZREM', ACTIVE, run.id)
  tx:run('ZREM', IDLE, run.id)
  Records.delete(tx, 'run:', run.id)
end

-- An item's fields: input, call (its record, while in the backlog), resume (the message that
-- begins the stage where it stands or has failed), outcome and payload (its value or error).
function Run.get(tx, run, field, index)
  return tx:run('HGET', Run.key(run, 'run-items'), field .. ':' .. index)
end

function Run.set(tx, run, field, index, value)
  local key = Run.key(run, 'run-items')
  if value and value ~= '' then tx:run('HSET', key, field .. ':' .. index, value)
  else tx:run('HDEL', key, field .. ':' .. index) end
end

function Run.count(tx, run, stage, state, amount)
  add(run.stages[stage], state, amount)
  Run.touch(tx, run)
end

-- Remembers where a stage's calls go, so that `describe` can say if no worker is there.
function Run.note_route(run, stage, route)
  run.stages[stage].routes = run.stages[stage].routes or {}
  run.stages[stage].routes[route] = true
end

-- Every item stored so far has ended.
function Run.is_idle(run)
  return (run.succeeded or 0) + (run.failed or 0) + (run.cancelled or 0) == (run.total or 0)
end

-- Besides, no client is about to add more.
function Run.is_done(tx, run)
  if run.held or not Run.is_idle(run) or (run.retrying or 0) > tx.now then return false end
  return run.sealed or (run.attended or 0) <= tx.now
end

-- Returns a new call of the callback with this name, and its message. Nil if the run has none.
function Run.callback(tx, run, name)
  local stored = Run.get(tx, run, 'call', name)
  if not stored then return nil end
  local call, number = cjson.decode(stored), tx:next_number()
  -- Each needs a task id of its own, since workers tell their running tasks apart by it.
  local task_id = call.task_id:sub(1, -13) .. number:sub(-12)
  local message = Run.get(tx, run, 'resume', name):gsub((call.task_id:gsub('%p', '%%%0')), task_id)
  call.id, call.task_id, call.tags = call.id .. '.' .. number, task_id, nil
  return call, message
end

-- Enters the call of `on_complete`, once each time that the run becomes done. True if it just has.
function Run.complete(tx, run)
  if run.completed or not (run.sealed and Run.is_done(tx, run)) then return false end
  run.completed, run.has_news = true, true
  Run.touch(tx, run)
  local callback = Run.get(tx, run, 'call', 'complete')
  if callback then
    callback = cjson.decode(callback)
    callback.id = callback.id .. '.' .. tx:next_number()
    Arrival.enter(tx, callback, Run.get(tx, run, 'resume', 'complete'))
  end
  return true
end

-- An item that ended because of its parts is counted at the stage that split it, since the stages
-- of its parts count parts.
local function count_outcome(tx, run, outcome, amount)
  add(run, outcome.state, amount)
  if outcome.split_stage then Run.count(tx, run, outcome.split_stage, 'ended_in_parts', amount)
  else Run.count(tx, run, outcome.stage, outcome.state, amount) end
end

-- `outcome` has state (succeeded, failed or cancelled) and stage. A failure has error or fate, and
-- `split` if the item's parts are kept for a retry. It also keeps the item's `keys`.
function Run.record(tx, run, index, outcome, payload, resume, keys)
  Keys.on_end(tx, run, keys, outcome.state == 'failed')
  outcome.keys = outcome.state == 'failed' and keys or nil
  run.endings = tx:run('RPUSH', Run.key(run, 'run-ended'), index)
  outcome.number = run.endings
  Run.set(tx, run, 'outcome', index, cjson.encode(outcome))
  Run.set(tx, run, 'payload', index, payload)
  Run.set(tx, run, 'resume', index, outcome.state == 'failed' and resume)
  if outcome.state == 'failed' then tx:run('ZADD', Run.key(run, 'run-failed'), index, index) end
  count_outcome(tx, run, outcome, 1)
  run.has_news = run.has_news or run.streamed
end

-- The item's outcome, if that is still the failure with this `number`.
function Run.failure(tx, run, index, number)
  local outcome = cjson.decode(Run.get(tx, run, 'outcome', index) or '{}')
  return outcome.state == 'failed' and outcome.number == number and outcome or nil
end

-- Undoes the failure with this `number`, and returns it. Nil if the item has moved on from it.
function Run.reopen(tx, run, index, number)
  local outcome = Run.failure(tx, run, index, number)
  if not outcome then return nil end
  Run.set(tx, run, 'outcome', index, nil)
  Run.set(tx, run, 'payload', index, nil)
  tx:run('ZREM', Run.key(run, 'run-failed'), index)
  count_outcome(tx, run, outcome, -1)
  run.completed, run.stopped = nil, nil
  return outcome
end

-- Has `feed(tx, record)` called once the lines have settled.
function Run.defer(tx, feed, record)
  tx.to_feed = tx.to_feed or {}
  tx.to_feed[#tx.to_feed + 1] = {feed, record}
end

function Run.resume_feeding(tx, run_id)
  local run = Run.find(tx, run_id)
  if run then Backlog.feed_soon(tx, run) end
end

function Run.feed_all(tx)
  local pending = tx.to_feed
  tx.to_feed = nil
  for _, each in ipairs(pending) do each[1](tx, each[2]) end
  return true
end

local function cancel(tx, call, run)
  if run.stopped == 'all' or not (call.item.begun or call.token) then
    Leaving.revoke(tx, call, 'revoked')
  end
end

local function supersede(tx, call)
  local keys = call.item.keys
  if not Keys.is_superseded(tx, keys, call) then return end
  if call.state == 'running' then return Conflict.stop(tx, call) end
  Leaving.drop(tx, call, 'superseded', Limit.find(tx, keys.mutex.id))
end

-- Drops the calls of a stopped run, from the call `after` on. Running calls finish first. Given the
-- `tag` of a mutex, it ends the calls of the items that a newer one has superseded instead.
function Run.sweep(tx, run_id, after, tag)
  local run = Run.find(tx, run_id)
  while tag or (run and run.stopped) do
    local call = Call.tagged(tx, tag or run.tag, 1, after)[1]
    if not call then return end
    if not tx:spend() then return Timer.resume(tx, 'sweep', run_id, after, tag) end
    if call.item then Call.attempt(tx, call, tag and supersede or cancel, run) end
    after = call.id
  end
end

function Run.describe(tx, run)
  local stages = {}
  for i, stage in ipairs(run.stages) do
    local unstaffed = {}
    for route in pairs(stage.routes or {}) do
      if not Routes.is_staffed(tx, route) then unstaffed[#unstaffed + 1] = route end
    end
    stages[i] = {
      name = stage.name, waiting = stage.waiting, running = stage.running, snoozed = stage.snoozed,
      failed = stage.failed, cancelled = stage.cancelled, unstaffed = unstaffed,
      of_parts = stage.of_parts, implicit = stage.implicit, parts_done = stage.parts_done,
      in_parts = stage.in_parts, ended_in_parts = stage.ended_in_parts,
      skipped = stage.skipped, items_skipped = stage.items_skipped,
    }
  end
  return {
    id = run.id, pipeline = run.pipeline, started = run.started, stages = stages,
    total = run.total, succeeded = run.succeeded, failed = run.failed, cancelled = run.cancelled,
    unplaced = run.unplaced, sealed = run.sealed, stopped = run.stopped,
    done = Run.is_done(tx, run), news = run.news, endings = run.endings or 0,
  }
end

-- Milliseconds for which a run with nothing in flight is kept, or nil if it stays.
local function life_of(tx, run)
  if not (run.held or Run.is_idle(run)) then return nil end
  local keep = run.keep or (not run.sealed and UNSEALED_LIFE)
  return keep and math.ceil(keep + math.max(0, (run.attended or 0) - tx.now)) or nil
end

local function save(tx, run)
  if run.has_news then
    run.news = tx:run('XADD', Run.key(run, 'run-news'), 'MAXLEN', 1, '*', 'news', 1)
  end
  local life, was_active = life_of(tx, run), run.active
  run.has_news, run.active = nil, not (run.held or Run.is_idle(run)) or nil
  run.expires = life and math.ceil(tx.now + life)
  if run.active and was_active then return end
  tx:run('ZREM', run.active and IDLE or ACTIVE, run.id)
  if run.active then tx:run('ZADD', ACTIVE, run.started, run.id)
  else tx:run('ZADD', IDLE, run.expires or '+inf', run.id) end
end

function Run.save_all(tx)
  if tx.splits then Split.save_all(tx) end
  Records.each_changed(tx, 'run:', save)
end

-- Deletes up to `count` runs that have been kept for long enough, and returns their number.
function Run.expire(tx, count)
  local ids = tx:run('ZRANGEBYSCORE', IDLE, '-inf', tx.now, 'LIMIT', 0, count)
  for _, id in ipairs(ids) do Run.discard(tx, {id = id}) end
  return #ids
end
