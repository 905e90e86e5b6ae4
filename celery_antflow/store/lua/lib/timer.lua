-- Chores that fall due: snoozes, time-outs, rates with room again, and unfinished batches.
-- Members are `chore:argument`. Any script with a lease may run them, but only one lease, the
-- timekeeper, is told when the next is due, so that a timer does not wake every worker.

local TIMERS = PREFIX .. 'timers'
local has_changed = false
-- Most scripts find no timer at all, and need not look twice.
local is_known_empty = false
-- A timer that is run more than this many ms late had no worker to run it.
local OVERDUE = 1000
local overdue_since

-- When the timer that is being run fell due, if it is overdue.
function Timer.overdue_since() return overdue_since end

-- When the first timer was due before this script changed any, if it has looked.
local known_due

function Timer.at(chore, argument, due)
  command('ZADD', TIMERS, 'LT', due, chore .. ':' .. argument)
  has_changed, is_known_empty = true, false
end

function Timer.resume(chore, argument) Timer.at(chore, argument, now) end

function Timer.settle_in(limit, delay)
  if delay == NEVER then return end
  limit.timed = true
  Limit.touch(limit)
  -- A shorter delay would be lost in rounding, and the timer would spin.
  Timer.at('settle', limit.id, now + (delay > 0 and math.max(delay, 0.01) or 0))
end

function Timer.set(call, chore, delay)
  call.timers = call.timers or {}
  call.timers[chore] = true
  Call.touch(call)
  Timer.at(chore, call.id, now + delay)
end

function Timer.cancel(call, chore)
  if not (call.timers and call.timers[chore]) then return end
  call.timers[chore] = nil
  if not next(call.timers) then call.timers = nil end
  Call.touch(call)
  command('ZREM', TIMERS, chore .. ':' .. call.id)
end

function Timer.cancel_all(call)
  while call.timers do Timer.cancel(call, (next(call.timers))) end
end

local function run_for_call(call, chore)
  Timer.cancel(call, chore)
  if chore == 'wake' then Call.wake(call)
  elseif chore == 'abandon' then Stall.abandon(call)
  elseif chore == 'give_up' then Call.drop(call, call.timeout_fate)
  else
    call.passed = nil
    Call.requeue(call)
  end
end

local function run(chore, argument)
  if chore == 'settle' then
    local limit = Limit.find(argument)
    return limit and Line.unsettle(limit)
  elseif chore == 'reap' then
    return Lease.reap(argument)
  elseif chore == 'stall' then
    return Stall.sweep(unpack(decode(argument)))
  elseif chore == 'review' then
    return Stall.review(argument)
  elseif chore == 'lapse' then
    return Lease.close_lapsed(tonumber(argument))
  elseif chore == 'revoke' then
    return Call.revoke_tagged(unpack(decode(argument)))
  elseif chore == 'purge' then
    return Call.purge(unpack(decode(argument)))
  elseif chore == 'resize' then
    return Timer.resize(unpack(decode(argument)))
  elseif chore == 'item' then
    return Item.on_timer(argument)
  end
  local call = Call.find(argument)
  if not call then return Repair.salvage(argument) end
  -- A call that stands in for a damaged one has none of its timers.
  if call.timers and call.timers[chore] then Call.attempt(call, run_for_call, chore) end
end

-- Has the lines of one page of a family's limits follow its new size. The walk is over the
-- family's own index, unless an older release may have left limits out of that. Older releases run
-- this timer too; they ignore `own_cursor`, and so start again over all limits.
local function resize_members(name, cursor, own_cursor)
  local is_own = cursor == '0' and Recount.is_index_complete()
  local key = PREFIX .. (is_own and 'family:' .. name or 'limits')
  local page = command('ZSCAN', key, is_own and own_cursor or cursor, 'COUNT', 64)
  for i = 1, #page[2], 2 do
    local limit = Limit.find(page[2][i])
    if limit and limit.family == name then Timer.settle_in(limit, 0) end
  end
  local next_cursor = tostring(page[1])
  if next_cursor == '0' then return end
  Timer.resume('resize', encode(is_own and {name, '0', next_cursor} or {name, next_cursor}))
end

-- An operator's value for a limit or a family has changed or run out: its lines must follow.
function Timer.resize(name, cursor, own_cursor)
  local stored = command('HGET', PREFIX .. 'overrides', name)
  local override = stored and decode(stored)
  if override and override.expires and override.expires <= now then
    if override.paused then command('HSET', PREFIX .. 'overrides', name, encode({paused = true}))
    else command('HDEL', PREFIX .. 'overrides', name) end
  elseif override and override.expires then
    Timer.at('resize', encode({name, '0'}), override.expires)
  end
  Limit.forget_rules()
  if Limit.find(name) then Line.unsettle(Limit.find(name)) end
  resize_members(name, cursor, own_cursor)
end

local function first()
  if is_known_empty then return nil end
  local found = command('ZRANGE', TIMERS, 0, 0, 'WITHSCORES')
  is_known_empty = not found[1]
  return found[1], tonumber(found[2])
end

function Timer.run_due()
  while true do
    local member, due = first()
    if not has_changed then known_due = due end
    if not member or due > now then return end
    has_changed = true
    if not Store.spend() then return end
    command('ZREM', TIMERS, member)
    local chore, argument = member:match('^([%a_]+):(.*)$')
    overdue_since = now - due > OVERDUE and math.floor(due) or nil
    run(chore, argument)
    Line.settle_all()
    overdue_since = nil
    -- One page of a scan is a script's worth of work.
    if chore == 'resize' then return end
  end
end

function Timer.resign(lease)
  if meta.timekeeper == lease.id then meta.timekeeper, has_changed = nil, true end
end

-- Milliseconds until the next timer, if the caller's lease is the one to mind it.
function Timer.appoint(lease)
  if lease and (has_changed or not meta.timekeeper) then meta.timekeeper = lease.id end
  if not has_changed and not (lease and lease.id == meta.timekeeper) then return nil end
  local _, due = first()
  if not due then return nil end
  if lease then return math.max(0, due - now) end
  -- The timekeeper will look at that moment anyway.
  if meta.timekeeper and known_due and known_due > now and due >= known_due then return nil end
  meta.timekeeper = meta.timekeeper or Lease.any_id()
  if meta.timekeeper then Lease.tell(meta.timekeeper, {tick = true}) end
end
