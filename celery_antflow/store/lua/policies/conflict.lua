-- What `on_conflict` does at a mutex: 'skip', 'latest' or 'replace'.
--
-- Under the last two, a task's calls of one mutex are *rivals*. Each has a tag that lists them in
-- the order of entering. Two workers can enter neighbouring messages in either order, so the
-- sender's stamp counts as well: `sent` (16 digits, in microseconds) and `sender` (the process
-- whose clock that is).
local Conflict = ...
local Index = require('base.index')
local Memory = require('base.memory')
local Util = require('base.util')
local Admission = require('core.admission')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Lease = require('workers.lease')
local Routes = require('workers.routes')

local NONE = Util.NONE
-- For how many ms the newest stamp is remembered. A Redis broker delivers a message again after an
-- hour.
local MEMORY = 2 * 3600000
-- Between two senders, a wider gap is more likely a wrong clock than a late message.
local LARGEST_GAP = 60e6
local SUBJECT_WIDTH, NUMBER_WIDTH = 20, 16
local MOST_LOOKED_AT = 16

function Conflict.is_mutex(need) return not need.place and need.id:sub(1, 6) == 'mutex:' end

-- If the stamp that is remembered for `subject` is newer than this one: its sender, and its note.
function Conflict.newer_than(tx, subject, stamp)
  local newest = stamp.sent and Memory.get(tx, 'newest:' .. subject)
  if not newest then return nil end
  local sender, note = newest:sub(NUMBER_WIDTH + 1):match('^(%S*) (.*)$')
  local gap = tonumber(newest:sub(1, NUMBER_WIDTH)) - tonumber(stamp.sent)
  if gap > 0 and (sender == stamp.sender or gap < LARGEST_GAP or stamp.retry) then
    return sender, note
  end
end

function Conflict.set_newest(tx, subject, stamp, note)
  Memory.set(tx, 'newest:' .. subject, stamp.sent .. stamp.sender .. ' ' .. (note or ''), MEMORY)
end

-- Whether `holder` has no worker to start it, while the call has one.
local function is_stranded(tx, holder, call)
  if Routes.is_staffed(tx, holder.route) then return false end
  return call.hold or Routes.is_staffed(tx, call.route)
end

-- The call would have to wait for this need. Drops it if that is a mutex, and returns true.
function Conflict.skips(tx, call, need, limit)
  if need.turn or not Conflict.is_mutex(need) then return false end
  local members = Index.range(tx, 'holders:' .. limit.id, '', MOST_LOOKED_AT)
  local may_wait = members[1] ~= nil
  for _, member in ipairs(members) do
    local holder = Call.find(tx, Permits.id_in(member))
    -- A chain's next link or a callback is sent just before the call that it follows has left.
    if holder and holder.id == call.after then return false end
    local held = holder and Call.need_of(holder, need.id)
    may_wait = may_wait and held and not held.key and held.held ~= 'active'
      and holder.state == 'ready' and is_stranded(tx, holder, call)
  end
  if not may_wait then Leaving.drop(tx, call, 'skipped', limit) end
  return not may_wait
end

local function rival_in(tx, member)
  return Call.find(tx, member:sub(SUBJECT_WIDTH + NUMBER_WIDTH + 1))
end

-- The worker is told to terminate a running call, which keeps its permits until it has stopped.
function Conflict.stop(tx, call)
  local lease = not call.hold and not call.revoked and Lease.find(tx, call.lease)
  Leaving.revoke(tx, call, 'superseded')
  if not lease then return end
  lease.stop = lease.stop or {}
  table.insert(lease.stop, call.id)
  Lease.wake(tx, lease)
end

local function supersede(tx, rival, call, limit)
  local is_replaced = call.conflict == 'replace' and rival.id ~= call.after
  if rival.state == 'running' then return is_replaced and Conflict.stop(tx, rival) end
  -- A call that has the mutex is about to start, or has started before. It goes first.
  local has_mutex = Call.need_of(rival, limit.id).held and (rival.token or not rival.retry)
  if is_replaced or not has_mutex or (not rival.token and is_stranded(tx, rival, call)) then
    Leaving.drop(tx, rival, 'superseded', limit)
  end
end

-- Deals with the rivals that entered before the call, past the member `after`.
function Conflict.supersede_older(tx, call_id, limit_id, after)
  local call = Call.find(tx, call_id)
  local need = call and Call.need_of(call, limit_id)
  while need and need.rivalry do
    local member = Index.first(tx, 'tags', need.rivalry:sub(1, SUBJECT_WIDTH), after)
    local rival = member and rival_in(tx, member)
    if not member or rival == call then return end
    if after and not tx:spend() then
      return Timer.resume(tx, 'supersede', call_id, limit_id, after)
    end
    if rival then Call.attempt(tx, rival, supersede, call, Limit.of(tx, need))
    else Index.remove(tx, 'tags', member) end
    after = member
  end
end

-- Whether another task id has come for the mutex since this call's first attempt did.
local function is_overtaken(tx, call, subject)
  for _, member in ipairs(Index.range(tx, 'tags', subject, MOST_LOOKED_AT)) do
    local rival = rival_in(tx, member)
    if rival and rival.task_id ~= call.task_id then return true end
  end
end

-- Lists a new call among its rivals. Returns false if a newer one has superseded it already.
function Conflict.enter(tx, call)
  local mutexes = {}
  for _, need in ipairs(call.conflict ~= 'skip' and call.needs or NONE) do
    if Conflict.is_mutex(need) then
      local subject = Util.label(cjson.encode({need.id, call.name}), SUBJECT_WIDTH)
      local is_stale = Conflict.newer_than(tx, subject, call)
        or (call.resent and Memory.get(tx, 'failed:' .. subject) ~= call.task_id)
      if is_stale or (call.retry and is_overtaken(tx, call, subject)) then
        Leaving.drop(tx, call, 'superseded', Limit.of(tx, need))
        return false
      end
      mutexes[need] = subject
    end
  end
  for need, subject in pairs(mutexes) do
    local number = call.retry and Admission.front_turn(call.rank) or call.rank
    need.key, need.rivalry = true, subject .. number
    Call.tag(tx, call, need.rivalry)
    Memory.forget(tx, 'failed:' .. subject)
    if call.sent and not call.retry then Conflict.set_newest(tx, subject, call) end
  end
  call.resent = nil
  return true
end

-- A call that is rejected goes to the back of its line, where it would run after a newer rival. So
-- this drops it if it has one, and returns true.
function Conflict.gives_way(tx, call)
  for _, need in ipairs(call.needs) do
    if need.rivalry and is_overtaken(tx, call, need.rivalry:sub(1, SUBJECT_WIDTH)) then
      Leaving.drop(tx, call, 'superseded', Limit.of(tx, need))
      return true
    end
  end
end

-- A failed call may be sent again only while it is still the newest of its rivals.
function Conflict.on_failure(tx, call, kept_for)
  for _, need in ipairs(call.needs) do
    local subject = need.rivalry and need.rivalry:sub(1, SUBJECT_WIDTH)
    if subject and not is_overtaken(tx, call, subject) then
      Memory.set(tx, 'failed:' .. subject, call.task_id, kept_for)
    end
  end
end

-- The call is about to ask for its permits. One that was sent with a delay supersedes nobody until
-- then.
function Conflict.begin(tx, call)
  for _, need in ipairs(call.needs) do
    if need.rivalry and not (call.retry or call.token) then
      Conflict.supersede_older(tx, call.id, need.id)
    end
  end
end

function Conflict.forget(tx, call)
  for _, need in ipairs(call.needs) do
    if need.rivalry then Call.untag(tx, call.id, need.rivalry) end
  end
end
