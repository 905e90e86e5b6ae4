-- Calls that run together. `BatchRecord` in `store/protocol.py` describes `call.batch`.
--
-- The batch is itself a call, with no message. It has the needs of its members, and `members`,
-- their number. It sleeps until it is full or has waited long enough, and then asks for its permits
-- like any other call. Meanwhile its members are `gathered`, and more can join. When it starts,
-- each member becomes a running call that holds only its own keys and places.
local Batch = ...
local Index = require('base.index')
local Util = require('base.util')
local Admission = require('core.admission')
local Arrival = require('core.arrival')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Permits = require('core.permits')
local Repair = require('core.repair')

local NONE = Util.NONE
local MOST_BYTES, RANK_WIDTH = 16 * 1024 * 1024, 16

local function key_of(batch_id) return 'members:' .. batch_id end

-- Whether the batch takes this need on behalf of its members.
local function is_shared(need) return not (need.key or need.place) end

-- Calls `visit` with each need of the batch whose cost adds up, and what the member adds to it.
local function each_sum(batch, member, visit)
  for _, field in ipairs({'needs', 'per_worker'}) do
    local costs = {}
    for _, need in ipairs(member[field] or NONE) do costs[need.id] = need.summed and need.cost end
    for _, need in ipairs(batch[field] or NONE) do
      if costs[need.id] then visit(need, costs[need.id]) end
    end
  end
end

local function shared_needs(needs)
  local shared = {}
  for _, need in ipairs(needs) do
    if is_shared(need) then
      local copy = Util.copy(need)
      copy.cost, copy.turn, copy.lane = need.summed and 0 or need.cost, nil, nil
      shared[#shared + 1] = copy
    end
  end
  return shared
end

local function open(tx, call, tag)
  local batch = {
    id = 'batch:' .. tx:next_number(), name = call.name, route = call.route, fair = call.fair,
    priority = call.priority, needs = shared_needs(call.needs), members = 0, bytes = 0,
    tags = {tag}, per_worker = call.per_worker and shared_needs(call.per_worker),
  }
  Call.create(tx, batch)
  Call.move(tx, batch, 'snoozed', tx.now + call.batch.max_wait)
  return batch
end

-- No further call joins the batch, so it need not sleep on.
local function close(tx, batch)
  Call.untag(tx, batch.id, batch.tags[1])
  if batch.state == 'snoozed' then Arrival.wake(tx, batch) end
end

local function has_room(tx, batch, call)
  local fits = batch.state ~= 'running' and batch.bytes + call.batch.bytes <= MOST_BYTES
  each_sum(batch, call, function(need, cost)
    local limit = Limit.find(tx, need.id) or Limit.blank(need)
    local largest = Limit.rule(tx, limit).largest
    if need.cost + cost > (largest > 0 and largest or need.burst or need.size) then fits = false end
  end)
  return fits
end

local function count(tx, batch, member, sign)
  batch.members, batch.bytes = batch.members + sign, batch.bytes + sign * member.batch.bytes
  each_sum(batch, member, function(need, cost)
    local held = need.held
    if held == 'active' or held == 'spent' then return end
    if held then Permits.set(tx, batch, need, nil) end
    need.cost = math.max(0, need.cost + sign * cost)
    if held then Permits.set(tx, batch, need, held) end
    if batch.line == need.id then Limit.review(tx, Limit.of(tx, need)) end
  end)
  Call.touch(tx, batch)
end

-- For an `admitting` call that has its keys and its places.
function Batch.gather(tx, call)
  local name = call.batch.tag .. call.batch.size .. call.route .. ((call.fair or NONE).key or '')
  for _, need in ipairs(call.per_worker or NONE) do name = name .. need.id end
  local tag = Util.label(name, 20)
  local batch = Call.tagged(tx, tag, 1)[1]
  call.batch.bytes, call.batch.ran_with = #Call.message(tx, call.id), nil
  if batch and not has_room(tx, batch, call) then
    close(tx, batch)
    batch = nil
  end
  batch = batch or open(tx, call, tag)
  call.batch.id = batch.id
  Call.move(tx, call, 'gathered')
  if batch.members >= call.batch.size then close(tx, batch) end
end

function Batch.add(tx, call)
  Index.add(tx, key_of(call.batch.id), call.rank .. call.id)
  count(tx, Call.find(tx, call.batch.id), call, 1)
end

function Batch.remove(tx, call)
  local batch = Call.find(tx, call.batch.id)
  Index.remove(tx, key_of(call.batch.id), call.rank .. call.id)
  call.batch.id = nil
  if not batch or batch.is_ending then return end
  count(tx, batch, call, -1)
  if batch.members == 0 then Leaving.remove(tx, batch) end
end

-- Calls `step(tx, member, ...)` for each member, which takes it out of the batch. Returns them.
local function disband(tx, batch_id, step, ...)
  local members = {}
  for _, entry in ipairs(Index.run(tx, 'ZRANGE', key_of(batch_id), 0, -1)) do
    local member = Call.find(tx, entry:sub(RANK_WIDTH + 1))
    if member and member.state == 'gathered' then
      Call.attempt(tx, member, step, ...)
      members[#members + 1] = member
    elseif not member then
      Repair.salvage(tx, entry:sub(RANK_WIDTH + 1))
    end
  end
  Index.delete(tx, key_of(batch_id))
  return members
end

local function finish(tx, batch, step, ...)
  batch.is_ending = true
  Call.untag(tx, batch.id, batch.tags[1])
  return disband(tx, batch.id, step, ...)
end

-- The batch has started on a lease. `tx.batches` lists its members for the reply.
function Batch.start(tx, batch, lease)
  local members = finish(tx, batch, Admission.start, lease)
  for _, member in ipairs(members) do
    member.batch.ran_with = #members > 1 and #members or nil
    member.waited_for = batch.waited_for
  end
  tx.batches = tx.batches or {}
  tx.batches[batch.id] = members
end

function Batch.drop(tx, batch, fate, limit)
  finish(tx, batch, Leaving.drop, fate, limit)
  Leaving.remove(tx, batch)
end

local function gather_again(tx, member, size)
  Call.detach(tx, member)
  -- It has waited for company once already.
  member.batch.max_wait, member.batch.size = 0, size or member.batch.size
  Admission.advance(tx, member)
end

-- The members gather anew: the batch has outgrown a limit, or has not reached its worker.
-- With a `size`, their new batches are no larger.
function Batch.dissolve(tx, batch, size)
  finish(tx, batch, gather_again, size)
  Leaving.remove(tx, batch)
end

-- The same for a batch that has lost its record.
function Batch.salvage(tx, batch_id) disband(tx, batch_id, gather_again) end

-- The call was cut short among others, and any of them may be the cause. They go on in batches of
-- half that size, and only a call that is cut short alone has a delivery counted.
function Batch.halve(call)
  local batch = call.batch
  batch.size, batch.max_wait, batch.ran_with = math.ceil(batch.ran_with / 2), 0, nil
end
