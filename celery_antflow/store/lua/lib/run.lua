-- A pipeline's run: its counts, the backlog of items that have not entered, and their outcomes.
--
-- One item of the backlog at a time has the `turn`, and stands in its stage's line. Once that item
-- has a place, the next one enters. So runs take turns, and a large run makes no long line.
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
--   turn           an item has the turn
--   endings        how many outcomes have been recorded; each outcome's `number` comes from it
--   completed      `on_complete` has been called since the run last became done
--   news           the id of the entry in `run-news`, from which a client waits for the next change
--   active         it is listed as having items in flight, and its keys do not expire
--   stopped        'all' once the run is cancelled; 'unbegun' if items that have begun may finish

local RUN_KEYS = {'run', 'run-items', 'run-backlog', 'run-ended', 'run-failed', 'run-news'}
Run.ACTIVE, Run.IDLE = PREFIX .. 'runs', PREFIX .. 'idle-runs'
local UNSEALED_LIFE = 86400000
local runs, changed_runs, runs_to_feed = {}, {}, {}

function Run.key(run, name) return PREFIX .. name .. ':' .. run.id end

function Run.find(id)
  local run = runs[id]
  if run == nil then
    local stored = command('GET', PREFIX .. 'run:' .. id)
    run = stored and decode(stored) or false
    runs[id] = run
  end
  return run or nil
end

function Run.touch(run) changed_runs[run.id] = run end

function Run.open(run)
  run.started = math.floor(now)
  runs[run.id] = run
  Run.touch(run)
  return run
end

function Run.discard(run)
  for _, name in ipairs(RUN_KEYS) do command('UNLINK', Run.key(run, name)) end
  command('ZREM', Run.ACTIVE, run.id)
  command('ZREM', Run.IDLE, run.id)
  runs[run.id], changed_runs[run.id] = false, nil
end

-- An item's fields: input, call (its record, while in the backlog), resume (the message that
-- begins the stage where it stands or has failed), outcome and payload (its value or error).
function Run.get(run, field, index)
  return command('HGET', Run.key(run, 'run-items'), field .. ':' .. index)
end

function Run.set(run, field, index, value)
  local key = Run.key(run, 'run-items')
  if value and value ~= '' then command('HSET', key, field .. ':' .. index, value)
  else command('HDEL', key, field .. ':' .. index) end
end

function Run.count(run, stage, state, amount)
  add(run.stages[stage], state, amount)
  Run.touch(run)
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
function Run.is_done(run)
  if run.held or not Run.is_idle(run) or (run.retrying or 0) > now then return false end
  return run.sealed or (run.attended or 0) <= now
end

-- Enters the call of `on_complete`, once each time that the run becomes done. True if it just has.
function Run.complete(run)
  if run.completed or not (run.sealed and Run.is_done(run)) then return false end
  run.completed, run.has_news = true, true
  Run.touch(run)
  local callback = Run.get(run, 'call', 'complete')
  if callback then
    callback = decode(callback)
    callback.id = callback.id .. '.' .. Store.next_number()
    Call.enter(callback, Run.get(run, 'resume', 'complete'))
  end
  return true
end

-- An item that ended because of its parts is counted at the stage that split it, since the stages
-- of its parts count parts.
local function count_outcome(run, outcome, amount)
  add(run, outcome.state, amount)
  if outcome.split_stage then Run.count(run, outcome.split_stage, 'ended_in_parts', amount)
  else Run.count(run, outcome.stage, outcome.state, amount) end
end

-- `outcome` has state (succeeded, failed or cancelled) and stage. A failure has error or fate, and
-- `split` if the item's parts are kept for a retry.
function Run.record(run, index, outcome, payload, resume)
  run.endings = command('RPUSH', Run.key(run, 'run-ended'), index)
  outcome.number = run.endings
  Run.set(run, 'outcome', index, encode(outcome))
  Run.set(run, 'payload', index, payload)
  Run.set(run, 'resume', index, outcome.state == 'failed' and resume)
  if outcome.state == 'failed' then command('ZADD', Run.key(run, 'run-failed'), index, index) end
  count_outcome(run, outcome, 1)
  run.has_news = run.has_news or run.streamed
end

-- The item's outcome, if that is still the failure with this `number`.
function Run.failure(run, index, number)
  local outcome = decode(Run.get(run, 'outcome', index) or '{}')
  return outcome.state == 'failed' and outcome.number == number and outcome or nil
end

-- Undoes the failure with this `number`, and returns it. Nil if the item has moved on from it.
function Run.reopen(run, index, number)
  local outcome = Run.failure(run, index, number)
  if not outcome then return nil end
  Run.set(run, 'outcome', index, nil)
  Run.set(run, 'payload', index, nil)
  command('ZREM', Run.key(run, 'run-failed'), index)
  count_outcome(run, outcome, -1)
  run.completed, run.stopped = nil, nil
  return outcome
end

function Run.feed_soon(run) runs_to_feed[#runs_to_feed + 1] = run end

-- Adds an item to the backlog.
function Run.queue(run, index, call, message)
  call.item.run, call.item.index, call.item.queued = run.id, index, math.floor(now)
  Run.set(run, 'call', index, encode(call))
  Run.set(run, 'resume', index, message)
  command('RPUSH', Run.key(run, 'run-backlog'), index)
  add(run, 'unplaced', 1)
  Run.count(run, call.item.stage, 'waiting', 1)
  Run.note_route(run, call.item.stage, call.route)
end

-- The item that had the run's turn has a place, or has ended.
function Run.pass_turn(run)
  run.turn, run.has_news = nil, run.has_news or (run.streamed and not run.sealed)
  add(run, 'unplaced', -1)
  Run.touch(run)
  Run.feed_soon(run)
end

-- A call's ETA and expiry are stored as durations, which must shrink by its time in a backlog.
function Run.deduct_time_queued(call)
  local waited = now - call.item.queued
  if call.timeout_fate == 'expired' then
    call.timeout = math.max(0, call.timeout - math.max(0, waited - (call.delay or 0)))
  end
  call.delay = call.delay and call.delay > waited and call.delay - waited or nil
  call.item.queued = nil
end

-- Gives the turn to the next item of the backlog, or cancels that item if the run is stopped.
local function feed(run)
  if run.turn or not run.unplaced or (run.held and not run.stopped) then return end
  if not Store.spend() then return Timer.resume('item', 'feed:' .. run.id) end
  local index = tonumber(command('LPOP', Run.key(run, 'run-backlog')))
  local call, message = decode(Run.get(run, 'call', index)), Run.get(run, 'resume', index)
  Run.set(run, 'call', index, nil)
  Run.set(run, 'resume', index, nil)
  if run.stopped then
    Run.count(run, call.item.stage, 'waiting', -1)
    Run.record(run, index, {state = 'cancelled', stage = call.item.stage})
    Run.pass_turn(run)
    return Run.complete(run)
  end
  Run.deduct_time_queued(call)
  call.item.turn, call.item.counted = true, 'waiting'
  run.turn = true
  Run.touch(run)
  Item.enter(run, call, message)
end

-- Lets in the next item of each run whose turn was passed. If there is no such run, does the same
-- for the parts of splits. True if there was either.
function Run.feed_all()
  if not runs_to_feed[1] then return was_used(Split) and Split.feed_all() end
  local pending = runs_to_feed
  runs_to_feed = {}
  for _, run in ipairs(pending) do feed(run) end
  return true
end

-- Drops the calls of a stopped run, from the call `after` on. Running calls finish first.
function Run.sweep(run, after)
  while run.stopped do
    local id = Call.tagged(run.tag, after, 1)[1]
    if not id then return end
    if not Store.spend() then
      return Timer.resume('item', 'sweep:' .. encode({run.id, after}))
    end
    local call = Call.find(id)
    if call.item and (run.stopped == 'all' or not (call.item.begun or call.token)) then
      Call.revoke(call, 'revoked')
    end
    after = id
  end
end

function Run.describe(run)
  local stages = {}
  for i, stage in ipairs(run.stages) do
    local unstaffed = {}
    for route in pairs(stage.routes or {}) do
      if not Routes.is_staffed(route) then unstaffed[#unstaffed + 1] = route end
    end
    stages[i] = {
      name = stage.name, waiting = stage.waiting, running = stage.running, snoozed = stage.snoozed,
      failed = stage.failed, cancelled = stage.cancelled, unstaffed = unstaffed,
      of_parts = stage.of_parts, implicit = stage.implicit, parts_done = stage.parts_done,
      in_parts = stage.in_parts, ended_in_parts = stage.ended_in_parts,
    }
  end
  return {
    id = run.id, pipeline = run.pipeline, started = run.started, stages = stages,
    total = run.total, succeeded = run.succeeded, failed = run.failed, cancelled = run.cancelled,
    unplaced = run.unplaced, sealed = run.sealed, stopped = run.stopped, done = Run.is_done(run),
    news = run.news, endings = run.endings or 0,
  }
end

-- Milliseconds for which a run with nothing in flight is kept, or nil if it stays.
local function life_of(run)
  if not (run.held or Run.is_idle(run)) then return nil end
  local keep = run.keep or (not run.sealed and UNSEALED_LIFE)
  return keep and math.ceil(keep + math.max(0, (run.attended or 0) - now)) or nil
end

-- Also forgets a few idle runs that have expired. The list itself expires with its last run.
local function list_as_idle(run, life)
  command('ZREM', Run.ACTIVE, run.id)
  for _, id in ipairs(command('ZRANGEBYSCORE', Run.IDLE, 0, now, 'LIMIT', 0, 8)) do
    command('ZREM', Run.IDLE, id)
  end
  command('ZADD', Run.IDLE, life and math.ceil(now + life) or '+inf', run.id)
  local last = command('ZRANGE', Run.IDLE, -1, -1, 'WITHSCORES')[2]
  if last == 'inf' or last == NEVER then return command('PERSIST', Run.IDLE) end
  command('PEXPIRE', Run.IDLE, math.ceil(tonumber(last) - now))
end

local function save(run)
  if run.has_news then
    run.news = command('XADD', Run.key(run, 'run-news'), 'MAXLEN', 1, '*', 'news', 1)
  end
  local life, was_active = life_of(run), run.active
  run.has_news, run.active = nil, not (run.held or Run.is_idle(run)) or nil
  command('SET', Run.key(run, 'run'), encode(run))
  if run.active and was_active then return end
  for _, name in ipairs(RUN_KEYS) do
    if life then command('PEXPIRE', Run.key(run, name), life)
    else command('PERSIST', Run.key(run, name)) end
  end
  if not run.active then return list_as_idle(run, life) end
  command('ZREM', Run.IDLE, run.id)
  command('ZADD', Run.ACTIVE, run.started, run.id)
end

function Run.save_all()
  if was_used(Split) then Split.save_all() end
  for _, run in pairs(changed_runs) do save(run) end
  changed_runs = {}
end
