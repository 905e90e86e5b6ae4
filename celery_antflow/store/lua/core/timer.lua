-- Chores that fall due: snoozes, time-outs, rates with room again, and work that did not fit in its
-- script. Members are `chore:argument`. Any script may run them, but only one lease, the
-- timekeeper, is told when the next is due, so that a timer does not wake every worker.
local Timer = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Repair = require('core.repair')
local Conflict = require('policies.conflict')
local Override = require('policies.override')
local Run = require('pipeline.run')
local Split = require('pipeline.split')
local Lease = require('workers.lease')
local Ready = require('workers.ready')
local Seats = require('workers.seats')
local Skips = require('workers.skips')

-- A timer that is run more than this many ms late had no worker to run it.
local OVERDUE = 1000

-- A call has a field of the same name while such a timer is set.
local OF_CALLS = {
  wake = function(tx, call) Arrival.wake(tx, call) end,
  give_up = function(tx, call) Leaving.drop(tx, call, call.timeout_fate) end,
  unseat = function(tx, call) Seats.withdraw(tx, call) end,
}

-- Each names a function, which gets the arguments that were given to `Timer.at`.
local OTHERS = {
  reap = {Lease, 'reap'},
  lapse = {Lease, 'close_lapsed'},
  revoke = {Leaving, 'revoke_tagged'},
  purge = {Leaving, 'purge'},
  supersede = {Conflict, 'supersede_older'},
  resize = {Override, 'apply'},
  expire = {Override, 'expire'},
  repair = {Repair, 'sweep'},
  abandon = {Ready, 'abandon'},
  reopen = {Skips, 'reopen'},
  feed = {Run, 'resume_feeding'},
  sweep = {Run, 'sweep'},
  delete_parts = {Split, 'delete_parts'},
}

local function schedule(tx, member, due)
  tx:run('ZADD', 'timers', 'LT', due, member)
  -- Rounded down to what cjson can keep.
  due = math.floor(due * 10) / 10
  if due < (tx.meta.due or Util.NEVER) then tx.meta.due, tx.is_due_sooner = due, true end
end

function Timer.at(tx, due, chore, ...) schedule(tx, chore .. ':' .. cjson.encode({...}), due) end

function Timer.resume(tx, chore, ...) Timer.at(tx, tx.now, chore, ...) end

function Timer.forget(tx, chore, ...)
  tx:run('ZREM', 'timers', chore .. ':' .. cjson.encode({...}))
end

function Timer.settle_in(tx, limit, delay)
  -- A shorter delay would be lost in rounding, and the timer would spin.
  local due = tx.now + (delay > 0 and math.max(delay, 0.01) or 0)
  if due == Util.NEVER or (limit.due and limit.due > tx.now and limit.due <= due) then return end
  limit.due = math.ceil(due)
  Limit.touch(tx, limit)
  schedule(tx, 'settle:' .. limit.id, due)
end

function Timer.set(tx, call, chore, due)
  if call[chore] then Timer.cancel(tx, call, chore) end
  call[chore] = math.ceil(due)
  Call.touch(tx, call)
  schedule(tx, chore .. ':' .. call.id, due)
end

function Timer.cancel(tx, call, chore)
  if not call[chore] then return end
  call[chore] = nil
  Call.touch(tx, call)
  tx:run('ZREM', 'timers', chore .. ':' .. call.id)
end

local function run(tx, chore, argument)
  if OF_CALLS[chore] then
    local call = Call.find(tx, argument)
    if not call then return Repair.salvage(tx, argument) end
    -- A call that stands in for a damaged one has none of its timers.
    if not call[chore] then return end
    call[chore] = nil
    Call.attempt(tx, call, OF_CALLS[chore])
  elseif chore == 'settle' then
    local limit = Limit.find(tx, argument)
    if not limit then return end
    limit.due = nil
    Limit.unsettle(tx, limit)
  elseif OTHERS[chore] then
    OTHERS[chore][1][OTHERS[chore][2]](tx, unpack(cjson.decode(argument)))
  else
    tx:report('timer ' .. tostring(chore))
  end
end

-- With `is_thorough`, it does not trust `meta.due`.
function Timer.run_due(tx, is_thorough)
  if not (is_thorough or (tx.meta.due and tx.meta.due <= tx.now)) then return end
  while true do
    local found = tx:run('ZRANGE', 'timers', 0, 0, 'WITHSCORES')
    local due = tonumber(found[2])
    tx.meta.due, tx.exact_due = due and math.floor(due * 10) / 10, due
    if not due or due > tx.now then return end
    -- Whoever has found a timer due minds the next, since the timekeeper may be frozen.
    tx.is_due_sooner = true
    if not tx:spend() then return end
    tx:run('ZREM', 'timers', found[1])
    tx.overdue_since = tx.now - due > OVERDUE and math.floor(due) or nil
    run(tx, found[1]:match('^([%a_]+):(.*)$'))
    Admission.settle_lines(tx)
    tx.overdue_since = nil
  end
end

function Timer.resign(tx, lease)
  if tx.meta.timekeeper == lease.id then tx.meta.timekeeper, tx.is_due_sooner = nil, true end
end

-- Milliseconds until the next timer, if the caller's lease is the one to mind it.
function Timer.appoint(tx, lease)
  local meta = tx.meta
  if not meta.due then return nil end
  if lease then
    if tx.is_due_sooner or not meta.timekeeper then meta.timekeeper = lease.id end
    if meta.timekeeper ~= lease.id then return nil end
    local is_exact = tx.exact_due and tx.exact_due - meta.due < 0.1
    return math.max(0, (is_exact and tx.exact_due or meta.due) - tx.now)
  end
  if not tx.is_due_sooner then return nil end
  meta.timekeeper = meta.timekeeper or Lease.any_id(tx)
  if meta.timekeeper then Lease.tell(tx, meta.timekeeper, {tick = true}) end
end
