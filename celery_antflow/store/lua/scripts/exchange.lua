-- One round trip of a worker's gate: all its leaves, enters and claims since the last.
-- in:  a `Batch`; its payloads are the messages of the calls that it enters and reclaims
-- out: a `Reply` as JSON; then the messages of the grants that say `attached`
-- `store/protocol.py` describes both. A batch sent again gets the same reply and changes nothing.
local Script = ...
local Records = require('base.records')
local Util = require('base.util')
local Admission = require('core.admission')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Commit = require('core.commit')
local Leaving = require('core.leaving')
local Repair = require('core.repair')
local Timer = require('core.timer')
local Tombstones = require('core.tombstones')
local Claims = require('workers.claims')
local Endings = require('workers.endings')
local Lease = require('workers.lease')
local News = require('workers.news')
local Offers = require('workers.offers')
local Routes = require('workers.routes')
local Seats = require('workers.seats')

local NONE = Util.NONE
-- A reply takes no further call once its messages are this long.
local MOST_BYTES = 1024 * 1024
-- If the store is the broker too, only running calls can empty it. So a full store still takes
-- calls while it has fewer than this many.
local FEW_CALLS = 256

local function repeat_reply(tx, stored)
  local parts = {stored}
  for _, claim in ipairs(cjson.decode(stored).claims or NONE) do
    for _, grant in ipairs(claim.members or {claim}) do
      if grant.attached then parts[#parts + 1] = Call.message(tx, grant.id) end
    end
  end
  return parts
end

local function subscribe(tx, lease, subscription)
  lease.group, lease.broker = subscription.group, subscription.broker
  lease.order = subscription.order
  Routes.set(tx, lease, subscription.routes)
  return lease.queues and lease.broker and Routes.other_brokers(tx, lease)
end

local function take_leaves(tx, lease, leaves)
  if leaves[2] then
    local ids = {}
    for i, leave in ipairs(leaves) do ids[i] = leave.id end
    Records.prefetch(tx, 'calls', ids)
  end
  for _, leave in ipairs(leaves) do
    local call = Call.find(tx, leave.id)
    if call and call.token == leave.token then
      Call.attempt(tx, call, Leaving.leave, leave)
    elseif not call and Lease.remove_lost(tx, lease, leave.id) then
      if leave.how == 'done' then Repair.discard(tx, leave.id) else Repair.salvage(tx, leave.id) end
    end
  end
end

local function reclaim(tx, lease, input)
  local tokens, entered = {}, #(input.enter or NONE)
  for i, record in ipairs(input.reclaim) do
    local message = tx:payload(entered + i)
    tokens[record.id] = Call.attempt(tx, record, Arrival.reclaim, message, lease) or nil
  end
  return tokens
end

-- Returns the function that puts a call in the reply, and says whether that has room for more.
-- The worker still has the messages of the calls that it has just entered.
local function make_hand_out(tx, claimed, parts, is_known)
  local bytes = 0
  return function(call)
    claimed[#claimed + 1] = call
    for _, each in ipairs(call.members and tx.batches[call.id] or {call}) do
      if each.has_new_message then is_known[each.id] = nil end
      if not is_known[each.id] then
        parts[#parts + 1] = Call.message(tx, each.id)
        bytes = bytes + #parts[#parts]
      end
    end
    return bytes < MOST_BYTES
  end
end

local function grant_of(tx, call, is_known)
  local grant = Claims.grant(tx, call)
  if call.members then
    grant.members = {}
    for i, member in ipairs(tx.batches[call.id]) do
      grant.members[i] = grant_of(tx, member, is_known)
    end
  else
    grant.attached = not is_known[call.id] or nil
  end
  return grant
end

local function claim(tx, lease, input, reply, parts, is_known)
  local claimed = {}
  local hand_out = make_hand_out(tx, claimed, parts, is_known)
  -- Claims come before the urgent lines, so a block overtakes only calls that cannot start.
  Admission.settle_lines(tx)
  if lease.queues then
    reply.more = Claims.take(tx, lease, input.slots, input.paced, hand_out) or nil
    if reply.more and lease.woken_for then Offers.pass_on(tx, lease.woken_for) end
    lease.listening, lease.woken_for = not reply.more or nil, nil
  end
  Admission.settle(tx)
  if lease.handed then Seats.hand_out(tx, lease, hand_out) end
  -- The worker reads the outcome in this reply, so it needs no news of it.
  if tx.woken and (lease.listening or reply.more or not lease.queues) then
    tx.woken[lease.id] = nil
  end
  if lease.queues and tx.meta.endings and Endings.claim(tx, lease, hand_out) then
    Lease.wake(tx, lease)
  end
  if not claimed[1] then return end
  reply.claims = {}
  for i, call in ipairs(claimed) do reply.claims[i] = grant_of(tx, call, is_known) end
end

function Script.run(tx, input)
  local lease = Lease.find(tx, input.lease)
  if not lease then return {'{"lost":true}'} end
  local reply_key = 'lease:' .. lease.id .. ':reply'
  local stored = input.batch <= (lease.batch or 0) and tx:run('GET', reply_key)
  if stored then return repeat_reply(tx, stored) end

  local reply, parts, is_known = {refusal = input.enter and tx:refusal()}, {''}, {}
  if reply.refusal or not input.enter then tx:write_even_if_full() end
  if reply.refusal and tx:run('HLEN', 'calls') < FEW_CALLS then reply.refusal = nil end
  lease.batch, lease.no_events, lease.is_woken = input.batch, input.no_events, nil
  Lease.touch(tx, lease)
  Offers.begin(tx, lease)

  if input.subscription then reply.other_brokers = subscribe(tx, lease, input.subscription) end
  if input.confirm then Tombstones.confirm(tx, input.confirm) end
  if input.reclaim then reply.reclaimed = reclaim(tx, lease, input) end
  if input.leave then take_leaves(tx, lease, input.leave) end
  if input.audit then reply.disowned = Lease.audit(tx, lease, input.audit, reply.reclaimed) end
  for _, child in ipairs(input.bury or NONE) do
    local its_lease = Lease.find(tx, tx:run('HGET', 'children', child) or '')
    if its_lease then Lease.close(tx, its_lease) end
  end
  Admission.settle_lines(tx)
  Timer.run_due(tx)

  if input.enter and not reply.refusal then
    reply.entered = Arrival.admit_all(tx, input.enter)
    Admission.settle_lines(tx)
    for i, call in ipairs(input.enter) do
      is_known[call.id] = is_known[call.id] or reply.entered[i]
      if reply.entered[i] and call.state == 'ready' then Util.add(reply, 'ready', 1) end
    end
  end
  for _, tag in ipairs(input.revoke or NONE) do Leaving.revoke_tagged(tx, tag, 'revoked') end

  claim(tx, lease, input, reply, parts, is_known)
  reply.news = (tx.news or lease.untold) and News.take(tx, lease, is_known)
  reply.seats, reply.stop, lease.stop = lease.seats, lease.stop, nil
  reply.due = Commit.prepare(tx, lease)
  parts[1] = cjson.encode(reply)
  tx.strings = {tx.prefix .. reply_key, parts[1]}
  Commit.save(tx)
  return parts
end
