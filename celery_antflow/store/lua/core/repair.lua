-- Clears up after a record that is missing or unusable, so that it harms only its owner.
--
-- If a damaged call's message is still there, the call ends with the fate 'damaged'. Nothing says
-- which permits it had, so its id goes into the set `damaged`, and a walk over the limits in use
-- takes them back.
local Repair = ...
local Index = require('base.index')
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Line = require('core.line')
local Permits = require('core.permits')
local Timer = require('core.timer')
local Ledger = require('inspect.ledger')
local Batch = require('policies.batch')
local Item = require('pipeline.item')
local Split = require('pipeline.split')
local Lease = require('workers.lease')

local COUNTS = {'holders', 'reservations', 'used', 'reserved', 'lent', 'borrowed', 'promised'}
local A_DAY = 86400000

local function held_need(tx, limit, member)
  local id = Permits.id_in(member)
  local holder = Call.find(tx, id) or Split.find_holder(tx, id)
  local need = holder and Call.need_of(holder, limit.id)
  return need and need.held and need.held ~= 'spent' and need or nil
end

local function count_of(tx, key)
  local count = Index.run(tx, 'ZCARD', key)
  return count > 0 and count or nil
end

-- Works out a limit's counts again, from its indexes and the records of its holders.
function Repair.recount(tx, limit)
  local id, taken_slots, last_slot = limit.id, {}, -1
  for _, count in ipairs(COUNTS) do limit[count] = nil end
  for _, name in ipairs({'lent:', 'slots:', 'heads:'}) do Index.delete(tx, name .. id) end
  limit.lane, limit.mixed, limit.next_slot, limit.spare_slots = nil, true, nil, nil
  limit.waiting, limit.urgent = count_of(tx, 'line:' .. id), count_of(tx, 'urgent:' .. id)
  for _, member in ipairs(Index.run(tx, 'ZRANGE', 'holders:' .. id, 0, -1)) do
    local need = held_need(tx, limit, member)
    if need then Permits.count(tx, limit, need, 1)
    else Index.remove(tx, 'holders:' .. id, member) end
    if need and need.slot then
      taken_slots[need.slot], last_slot = true, math.max(last_slot, need.slot)
    end
  end
  Util.add(limit, 'next_slot', last_slot + 1)
  for slot = 0, last_slot do
    if not taken_slots[slot] then
      Util.add(limit, 'spare_slots', tx:run('ZADD', 'slots:' .. id, slot, slot))
    end
  end
  Line.each_lane(tx, limit, function(lane, first) Line.reindex(tx, limit, lane, first) end)
  Limit.review(tx, limit)
end

-- Goes on with the walk that takes back the permits of damaged calls.
function Repair.sweep(tx)
  local is_damaged = {}
  for _, id in ipairs(tx:run('SMEMBERS', 'damaged')) do is_damaged[id] = true end
  local position = Ledger.walk(tx, 'limits', tx.meta.repair, function(limit)
    for _, member in ipairs(Index.run(tx, 'ZRANGE', 'holders:' .. limit.id, 0, -1)) do
      if is_damaged[Permits.id_in(member)] then return Repair.recount(tx, limit) end
    end
  end)
  tx.meta.repair = position
  if position then Timer.resume(tx, 'repair') else tx:run('DEL', 'damaged') end
end

-- Forgets the call, and has its permits taken back.
function Repair.discard(tx, id)
  local old = Call.find(tx, id) or {id = id, copy_window = A_DAY, copied = true}
  pcall(Call.erase, tx, old)
  tx:run('SADD', 'damaged', id)
  -- The walk starts again, since it may have passed this call's limits.
  tx.meta.repair = nil
  Timer.resume(tx, 'repair')
end

-- Puts in the call's place one that needs nothing and only waits to be reported. `problem` is the
-- error that its record caused, if it had one.
function Repair.salvage(tx, id, route, problem)
  local old, message = Call.find(tx, id) or {id = id}, Call.message(tx, id)
  if old.state then pcall(Call.detach, tx, old) end
  Lease.disown(tx, old)
  if old.item then pcall(Item.on_end, tx, old, 'damaged') end
  Repair.discard(tx, id)
  if message == '' then Batch.salvage(tx, id) end
  if message == '' or old.fate == 'damaged' then return end
  tx:report('record of the call ' .. (old.task_id or id))
  local call = {
    id = id, name = old.name or '?', task_id = old.task_id or '?', needs = {},
    route = old.route or route or '*|', tags = old.tags, copy_window = old.copy_window,
    fate = 'damaged', problem = problem,
  }
  Call.create(tx, call, message)
  Call.move(tx, call, 'ending')
end
