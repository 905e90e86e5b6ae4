-- How a call comes into the store, and how it asks for its permits again after a sleep.
local Arrival = ...
local Records = require('base.records')
local Util = require('base.util')
local Admission = require('core.admission')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Line = require('core.line')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Tombstones = require('core.tombstones')
local Conflict = require('policies.conflict')
local Merge = require('policies.merge')
local Plan = require('policies.plan')

local NONE = Util.NONE

function Arrival.declare_needs(tx, call)
  for _, need in ipairs(call.needs) do Limit.declare(tx, need) end
  for _, need in ipairs(call.per_worker or NONE) do need.cost = need.cost or 1 end
end

-- An `admitting` call meets its rivals, and then asks for its permits.
function Arrival.begin(tx, call)
  if call.conflict then Conflict.begin(tx, call) end
  Admission.advance(tx, call)
end

-- A retry is sent while the attempt before it still runs, and goes on with that attempt's keys.
local function inherit_keys(tx, call)
  for _, need in ipairs(call.needs) do
    if need.ordered and not need.place then
      need.lane, need.turn = Line.FIRM, Admission.front_turn(call.rank)
      Permits.reserve(tx, call, need)
    end
  end
end

-- A call of an ordered mutex keeps the turn of its sending, even if it is to start later.
local function is_ordered(call)
  for _, need in ipairs(call.needs) do
    if need.ordered and Conflict.is_mutex(need) then return true end
  end
end

-- Enters a new call. It takes over the places of `predecessor` that its needs `carry`.
function Arrival.enter(tx, call, message, predecessor)
  local delay, timeout = call.delay, call.timeout
  call.delay, call.timeout = nil, nil
  Plan.choose_group(tx, call)
  Call.create(tx, call, message)
  Arrival.declare_needs(tx, call)
  if predecessor then Permits.carry_over(tx, predecessor, call) end
  if timeout then Timer.set(tx, call, 'give_up', tx.now + (delay or 0) + timeout) end
  if call.merge then Merge.open(tx, call) end
  if call.conflict and not Conflict.enter(tx, call) then return end
  if call.retry then inherit_keys(tx, call) end
  if not delay or is_ordered(call) then
    call.not_before = delay and math.ceil(tx.now + delay)
    Arrival.begin(tx, call)
  else
    Call.move(tx, call, 'snoozed', tx.now + delay)
  end
end

-- A woken call takes new turns. With its old ones, pollers could keep a line to themselves.
function Arrival.wake(tx, call)
  if call.fate then return Leaving.report(tx, call) end
  Call.detach(tx, call)
  call.rank, call.since, call.waited_for = tx:next_number(), tx.whole_now, nil
  Arrival.begin(tx, call)
end

local function admit(tx, call, message, is_from_sender)
  if call.merge then return Merge.admit(tx, call, message, is_from_sender) end
  Arrival.enter(tx, call, message)
end

-- Takes in the calls that a worker has received or a sender sends, whose messages are the script's
-- first payloads. Returns for each whether it is new, and not a copy of one that the store has or
-- had.
function Arrival.admit_all(tx, calls, is_from_sender)
  local are_new, ids = {}, {}
  for i, call in ipairs(calls) do ids[i] = call.id end
  Records.prefetch(tx, 'calls', ids)
  local has_tombstone = Tombstones.among(tx, calls)
  for i, call in ipairs(calls) do
    local original = Call.find(tx, call.id)
    are_new[i] = not (original or has_tombstone[call.id])
    if are_new[i] then
      Call.attempt(tx, call, admit, tx:payload(i), is_from_sender)
    elseif call.copy_window then
      Tombstones.note_copy(tx, call, original)
      if original then
        original.copied, original.copy_window = true, call.copy_window
        Call.touch(tx, original)
      end
    end
  end
  return are_new
end

-- Counts a call that a worker still runs, though the store has lost it or taken it back. Returns
-- its token, unless it has gone to another worker or was dropped for another reason.
function Arrival.reclaim(tx, record, message, lease)
  local call = Call.find(tx, record.id)
  if call and call.lease then return call.lease == lease.id and not call.fate and call.token end
  if call and call.fate then
    if call.fate ~= 'lost' then return nil end
    Leaving.remove(tx, call)
    call = nil
  end
  local token = record.token
  if not call then
    -- Its item has failed or is lost by now.
    call, record.item, record.delay, record.timeout = record, nil, nil, nil
    Plan.join_group(call, lease.group)
    Call.create(tx, call, message)
    Arrival.declare_needs(tx, call)
    if call.merge then Merge.open(tx, call) end
    call.retry = nil
    if call.conflict and not Conflict.enter(tx, call) then return nil end
  end
  Admission.step_back(tx, call)
  for _, need in ipairs(call.needs) do
    if need.per then
      Permits.release(tx, call, need)
      need.held = 'spent'
    end
  end
  for _, need in ipairs(Plan.bind(tx, call, lease)) do call.needs[#call.needs + 1] = need end
  Admission.start(tx, call, lease)
  -- The running code has this token, and reports its step with it.
  call.token = token or call.token
  return call.token
end
