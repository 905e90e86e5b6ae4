-- The ways in which a call stops running or stops waiting.
local Leaving = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Call = require('core.call')
local Limit = require('core.limit')
local Line = require('core.line')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Batch = require('policies.batch')
local Conflict = require('policies.conflict')
local Failed = require('policies.failed')
local Merge = require('policies.merge')
local Plan = require('policies.plan')
local Item = require('pipeline.item')
local Lease = require('workers.lease')
local News = require('workers.news')
local Seats = require('workers.seats')

local add = Util.add
-- Long snoozes end on a grid, so that one script wakes several pollers and one more claims them.
local LONG_SNOOZE, GRID = 2000, 25
local MOST_ATTEMPTS, UNTIL_NEXT_LOOK = 4, 100

local function let_go(tx, call)
  if call.seat then Seats.vacate(tx, call) end
  if call.give_up then Timer.cancel(tx, call, 'give_up') end
  Permits.release_all(tx, call)
end

function Leaving.remove(tx, call)
  if call.state ~= 'running' and call.state ~= 'ending' and call.state ~= 'reporting' then
    Call.detach(tx, call)
  end
  let_go(tx, call)
  Call.move(tx, call, 'gone')
end

-- Has a worker report the call's fate. Celery stores RETRY only after it has sent the retry, and
-- would overwrite that fate, so a retry's waits until the attempt before it has left.
function Leaving.report(tx, call)
  local task_tag = call.retry and call.tags and call.tags[1]
  for _, other in ipairs(task_tag and Call.tagged(tx, task_tag, MOST_ATTEMPTS) or Util.NONE) do
    if other.state == 'running' then
      Call.detach(tx, call)
      return Call.move(tx, call, 'snoozed', tx.now + UNTIL_NEXT_LOOK)
    end
  end
  Call.move(tx, call, 'ending')
end

-- Ends a call that will not run. It loses its permits at once, and `fate` says why. `limit` is the
-- one to blame, by default the one that it waits for.
function Leaving.drop(tx, call, fate, limit)
  if call.fate then return end
  limit = limit or call.line and Limit.find(tx, call.line)
  if call.members then return Batch.drop(tx, call, fate, limit) end
  call.fate, call.fate_limit = fate, limit and limit.id
  call.fate_size = limit and Limit.rule(tx, limit).size
  if call.state == 'running' and fate == 'superseded' then call.again = true end
  if call.merge then Merge.on_failure(tx, call) end
  if call.conflict then Conflict.forget(tx, call) end
  if call.hold then
    local lease = Lease.find(tx, call.seat)
    Leaving.remove(tx, call)
    return lease and Seats.tell(tx, lease, call)
  end
  Call.detach(tx, call)
  if call.item then Item.on_end(tx, call, fate) end
  let_go(tx, call)
  Leaving.report(tx, call)
end

-- Drops a call that is not running. One that runs is dropped if it ever comes back.
function Leaving.revoke(tx, call, fate)
  if call.hold then return end
  if call.state ~= 'running' then return Leaving.drop(tx, call, fate) end
  call.revoked = fate
  if call.merge then Merge.on_failure(tx, call) end
  Call.touch(tx, call)
end

function Leaving.revoke_tagged(tx, tag, fate, after)
  while true do
    local call = Call.tagged(tx, tag, 1, after)[1]
    if not call then return end
    -- A task id is nearly always one call, and must not start while its revoke waits for a timer.
    if after and not tx:spend() then return Timer.resume(tx, 'revoke', tag, fate, after) end
    Call.attempt(tx, call, Leaving.revoke, fate)
    after = call.id
  end
end

-- Drops the waiters of a limit that arrived up to the rank `last`.
function Leaving.purge(tx, limit_id, last, after)
  while true do
    local member, call = Line.next_member(tx, limit_id, after)
    if not member then return end
    if not tx:spend() then return Timer.resume(tx, 'purge', limit_id, last, after) end
    if call and call.line == limit_id and call.rank <= last then
      Call.attempt(tx, call, Leaving.drop, 'purged')
    else
      -- A dropped call can move the next one up, so the walk passes only those that stay.
      after = member
    end
  end
end

-- For a call that will start again: it gives up what it had on its worker, and pays its rates anew.
local function leave_worker(tx, call)
  if call.seat then Seats.vacate(tx, call) end
  call.urgent, call.since = nil, tx.whole_now
  for i = #call.needs, 1, -1 do
    local need = call.needs[i]
    if need.bound then
      Permits.release(tx, call, need)
      table.remove(call.needs, i)
    elseif need.per and need.held == 'spent' then
      need.held, need.lane = nil, nil
    elseif call.batch and not (need.key or need.place) then
      -- A member that was reclaimed has these itself. From now on a batch takes them for it.
      Permits.release(tx, call, need)
    end
  end
end

-- The call keeps its permits, and frees its slot for `delay` ms.
local function sleep(tx, call, delay)
  if call.revoked then return Leaving.drop(tx, call, call.revoked) end
  leave_worker(tx, call)
  if delay >= LONG_SNOOZE then delay = delay + -(tx.now + delay) % GRID end
  call.told = nil
  Call.move(tx, call, 'snoozed', tx.now + delay)
  News.note(tx, call)
end

-- Leaves the call `admitting`, with its keys and its places alone. If it `keeps_turns`, it will go
-- to the front of its lines.
function Leaving.unwind(tx, call, keeps_turns)
  Admission.step_back(tx, call)
  leave_worker(tx, call)
  if not keeps_turns then call.rank, call.waited_for = tx:next_number(), nil end
  call.turn = keeps_turns and Admission.front_turn(call.rank) or nil
  for _, need in ipairs(call.needs) do
    if not (need.place or need.held == 'spent') then
      local keeps_key = need.key and need.held
      Permits.release(tx, call, need)
      need.turn = keeps_key and Admission.front_turn(call.rank) or call.turn
      if keeps_key then
        need.lane = Line.FIRM
        Permits.reserve(tx, call, need)
      end
    end
  end
end

function Leaving.requeue(tx, call, keeps_turns)
  if call.revoked then return Leaving.drop(tx, call, call.revoked) end
  Leaving.unwind(tx, call, keeps_turns)
  Admission.advance(tx, call)
end

local function count_delivery(call)
  if call.batch and call.batch.ran_with then Batch.halve(call) else add(call, 'deliveries', 1) end
end

local function has_finished(call) return call.item and Item.has_finished(call) end

function Leaving.finish(tx, call, leave)
  if call.item and not call.fate then Item.on_end(tx, call, nil, leave.error) end
  if leave.error and call.merge then Merge.on_failure(tx, call) end
  if leave.error and leave.keep_for then Failed.keep(tx, call, leave) end
  -- A call that stands in for a damaged one may not know its tags.
  for _, tag in ipairs(leave.tags or Util.NONE) do Call.untag(tx, call.id, tag) end
  Leaving.remove(tx, call)
end

-- The call was cut short, or its worker is gone. If it is `acks_late` it goes back to the front,
-- and otherwise it fails. `may_be_cause`: the call itself may have brought that about.
function Leaving.orphan(tx, call, may_be_cause)
  -- A call that still has its seat never reached the worker.
  if call.seat and not call.hold then return Seats.withdraw(tx, call) end
  if call.hold or call.members then return Leaving.remove(tx, call) end
  if may_be_cause then count_delivery(call) end
  if call.fate then return Call.move(tx, call, 'ending') end
  if has_finished(call) then return Leaving.finish(tx, call, Util.NONE) end
  if not call.acks_late then return Leaving.drop(tx, call, 'lost') end
  call.again = true
  Leaving.requeue(tx, call, true)
end

-- A worker's report of a call that it had. `store/protocol.py` describes each `leave.how`.
function Leaving.leave(tx, call, leave)
  local how = leave.how
  -- Even if the call was taken back meanwhile: it has run, and has not started elsewhere.
  if how == 'done' or call.members then return Leaving.finish(tx, call, leave) end
  if not call.lease or call.seat then return end
  if call.fate then
    -- Its end could not be reported, so that is tried again later.
    add(call, 'snoozes', 1)
    return Call.move(tx, call, 'snoozed', tx.now + (leave.delay or 0))
  end
  if how == 'plan' then return Plan.complete(tx, call, leave.plan) end
  if how == 'drop' then return Leaving.drop(tx, call, leave.fate) end
  if how == 'lost' or how == 'stopped' then return Leaving.orphan(tx, call, how == 'lost') end
  if how == 'snooze' then
    add(call, 'snoozes', 1)
    call.deliveries = nil
    return sleep(tx, call, leave.delay)
  end
  if has_finished(call) then return Leaving.finish(tx, call, Util.NONE) end
  if how == 'requeue' then
    if leave.per_worker then Plan.add_per_worker(call, leave.per_worker) end
    -- Under `fair` it takes a turn in its new lane, and does not go to the front of it.
    return Leaving.requeue(tx, call, not (leave.per_worker and call.fair))
  end
  call.again = true
  if how == 'reject' then
    return Conflict.gives_way(tx, call) or Leaving.requeue(tx, call, false)
  end
  count_delivery(call)
  if leave.delay then sleep(tx, call, leave.delay) else Leaving.requeue(tx, call, true) end
end
