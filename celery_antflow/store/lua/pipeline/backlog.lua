-- The items of a run that have not entered.
--
-- One at a time is *entering*, and stands in its stage's line. Once that item has a place, the next
-- one enters. So runs take turns, and a large run makes no long line.
--
-- An item that has a `fair` key or a mutex holds no other back, since that may be another tenant's
-- or have another mutex. Such items all enter, and the lines order them.
--
-- A long backlog enters over many scripts, and a later run's item must not get its mutex first. So
-- runs with mutexes stand in the list `feeding`, and each minds the mutexes of those before it.
local Backlog = ...
local Util = require('base.util')
local Timer = require('core.timer')
local Item = require('pipeline.item')
local Keys = require('pipeline.keys')
local Run = require('pipeline.run')

local add = Util.add
-- A run that has more than this many before it waits for them, whatever their mutexes.
local MOST_RUNS_PASSED = 16

function Backlog.feed_soon(tx, run) Run.defer(tx, Backlog.feed, run) end

function Backlog.add(tx, run, index, call, message)
  call.item.run, call.item.index, call.item.queued = run.id, index, math.floor(tx.now)
  Run.set(tx, run, 'call', index, cjson.encode(call))
  Run.set(tx, run, 'resume', index, message)
  tx:run('RPUSH', Run.key(run, 'run-backlog'), index)
  add(run, 'unplaced', 1)
  if call.item.keys and call.item.keys.mutex then
    run.has_mutexes = true
    tx:run('SADD', Run.key(run, 'run-mutexes'), call.item.keys.tag)
  end
  Run.count(tx, run, call.item.stage, 'waiting', 1)
  Run.note_route(run, call.item.stage, call.route)
end

-- The item that was entering has a place, or has ended.
function Backlog.on_entered(tx, run)
  run.entering, run.has_news = nil, run.has_news or (run.streamed and not run.sealed)
  add(run, 'unplaced', -1)
  Run.touch(tx, run)
  Backlog.feed_soon(tx, run)
end

-- A call's ETA and expiry are stored as durations, which must shrink by its time in a backlog.
function Backlog.deduct_time_queued(tx, call)
  local waited = tx.now - call.item.queued
  if call.timeout_fate == 'expired' then
    call.timeout = math.max(0, call.timeout - math.max(0, waited - (call.delay or 0)))
  end
  call.delay = call.delay and call.delay > waited and call.delay - waited or nil
  call.item.queued = nil
end

-- Lets the next item of the backlog enter, or ends that item if it must not start.
local function enter_next(tx, run)
  local index = tonumber(tx:run('LPOP', Run.key(run, 'run-backlog')))
  local call = cjson.decode(Run.get(tx, run, 'call', index))
  local item, message = call.item, Run.get(tx, run, 'resume', index)
  Run.set(tx, run, 'call', index, nil)
  Run.set(tx, run, 'resume', index, nil)
  local outcome = run.stopped and {state = 'cancelled'} or Keys.admit(tx, run, item.keys)
  if outcome then
    outcome.stage = item.stage
    Run.count(tx, run, item.stage, 'waiting', -1)
    Run.record(tx, run, index, outcome)
    Backlog.on_entered(tx, run)
    return Run.complete(tx, run)
  end
  Backlog.deduct_time_queued(tx, call)
  item.is_entering, item.counted = true, 'waiting'
  run.entering = not (item.keys or call.fair) or nil
  if item.keys and not (item.keys.fair or call.fair) then
    -- All of its run's items stand in the line, and runs must still take turns there.
    call.fair = {key = run.tag, weight = 1, is_of_run = true}
  end
  Run.touch(tx, run)
  Item.enter(tx, run, call, message)
end

local function feeding(run) return 'feeding:' .. run.pipeline end

-- Whether an earlier run's backlog may have the mutex of this one's next item.
local function must_wait(tx, run, index)
  tx:run('ZADD', feeding(run), 'NX', tx:next_number(), run.id)
  local keys
  for _, id in ipairs(tx:run('ZRANGE', feeding(run), 0, MOST_RUNS_PASSED)) do
    if id == run.id then return false end
    local earlier = Run.find(tx, id)
    if not earlier then
      tx:run('ZREM', feeding(run), id)
      return must_wait(tx, run, index)
    end
    keys = keys or cjson.decode(Run.get(tx, run, 'call', index)).item.keys or Util.NONE
    if tx:run('SISMEMBER', Run.key(earlier, 'run-mutexes'), keys.tag or '') == 1 then break end
  end
  return true
end

-- The run's backlog is empty, so the next ones may be free to go on.
local function stop_feeding(tx, run)
  tx:run('UNLINK', Run.key(run, 'run-mutexes'))
  tx:run('ZREM', feeding(run), run.id)
  run.has_mutexes = nil
  Run.touch(tx, run)
  for _, id in ipairs(tx:run('ZRANGE', feeding(run), 0, MOST_RUNS_PASSED)) do
    Run.resume_feeding(tx, id)
  end
end

function Backlog.feed(tx, run)
  if run.held and not run.stopped then return end
  while not run.entering do
    local index = run.unplaced and tx:run('LINDEX', Run.key(run, 'run-backlog'), 0)
    if not index then return run.has_mutexes and stop_feeding(tx, run) end
    if run.has_mutexes and not run.stopped and must_wait(tx, run, index) then return end
    if not tx:spend() then return Timer.resume(tx, 'feed', run.id) end
    enter_next(tx, run)
  end
end
