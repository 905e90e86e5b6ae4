-- The two phases of the migration that move the calls. The first gives each call what it held. Only
-- when all permits are counted does the second let the calls ask for more, in their old order.
local Calls = ...
local Index = require('base.index')
local Admission = require('core.admission')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Limit = require('core.limit')
local Line = require('core.line')
local Permits = require('core.permits')
local Repair = require('core.repair')
local Timer = require('core.timer')
local Conflict = require('policies.conflict')
local Format1 = require('migrations.format1')

local PAGE = 50
local ORDER, ORDER_WIDTH = 'migrating-calls', 17
local READY, OTHER, SEATED, RUNNING = '0', '1', '2', '3'
-- What format 1 kept of a call's place in its lines.
local OF_CALLS = {
  'line', 'lease', 'seat', 'obstacle', 'urgent', 'timers', 'arrival', 'next_rank', 'turn',
  'indexed', 'resumed', 'passed', 'due_at', 'drops_rivals', 'joins',
}
local OF_NEEDS = {'rank', 'turn', 'idle', 'stalled', 'queued'}

-- The limit, with the size that was last declared. For its first holder it also gets the slots that
-- are taken.
local function limit_of(tx, need)
  local limit = Limit.of(tx, need)
  local is_first = need.held == 'active' and not limit.used
  if limit.per or (Limit.is_in_use(limit) and not is_first) then return limit end
  local is_json, old = pcall(cjson.decode, redis.call('GET', Format1.key(tx, 'limit:' .. need.id)))
  if not (is_json and type(old) == 'table') then return limit end
  limit.size = old.size
  if is_first then limit.next_slot, limit.spare_slots = old.next_slot, old.spare_slots end
  if is_first and Format1.has_any(tx, 'slots:' .. need.id) then
    redis.call('RENAME', Format1.key(tx, 'slots:' .. need.id), tx.prefix .. 'slots:' .. need.id)
  end
  return limit
end

-- `holder` is a call or a split.
function Calls.restore_permits(tx, holder)
  for _, need in ipairs(holder.needs) do
    for _, field in ipairs(OF_NEEDS) do need[field] = nil end
    if need.held == 'active' then
      Index.add(tx, 'holders:' .. need.id, 'h' .. holder.id)
      local limit = limit_of(tx, need)
      Permits.count(tx, limit, need, 1)
      Limit.touch(tx, limit)
    elseif need.held == 'granted' then
      limit_of(tx, need)
      need.held, need.turn = nil, Admission.front_turn(holder.rank)
      need.lane = Line.lane_of(tx, holder, need)
      Permits.reserve(tx, holder, need)
    end
  end
end

-- Calls that lacked only a worker come first. Those that were running on a worker that has died
-- come last, since they go to the front anyway and may start a pipeline's next step.
local function class_of(call)
  if call.seat and not call.hold then return SEATED end
  if call.hold or call.state == 'running' then return RUNNING end
  return call.state == 'ready' and READY or OTHER
end

local function load(tx, id, stored)
  local call = Format1.convert_call(tx, cjson.decode(stored))
  local rank, since, class = call.arrival or call.rank, call.since, class_of(call)
  local timers = Format1.key(tx, 'timers')
  local gives_up = call.timers and tonumber(redis.call('ZSCORE', timers, 'give_up:' .. id))
  call.not_before = call.timers and tonumber(redis.call('ZSCORE', timers, 'wake:' .. id)) or nil
  local has_lapsed = call.lease and redis.call('ZSCORE', Format1.key(tx, 'leases'), call.lease)
  call.has_crashed = has_lapsed and true or nil
  for _, need in ipairs(call.needs) do
    -- A call that was ready under 'latest' must not lend its mutex to a newer one.
    if Conflict.is_mutex(need) and (call.conflict == 'latest' or call.drops_rivals) then
      need.key = true
    end
  end
  for _, field in ipairs(OF_CALLS) do call[field] = nil end
  call.id = id
  Call.create(tx, call)
  call.rank, call.since, call.joined = rank, since, tx.whole_now
  Calls.restore_permits(tx, call)
  if gives_up then Timer.set(tx, call, 'give_up', gives_up) end
  Index.add(tx, ORDER, class .. rank .. id)
end

function Calls.load(tx, cursor)
  local key = Format1.key(tx, 'calls')
  local page = redis.call('HSCAN', key, cursor or '0', 'COUNT', PAGE)
  for i = 1, #page[2], 2 do
    local id = page[2][i]
    -- A scan can return a field twice.
    if redis.call('HDEL', key, id) == 1 and not pcall(load, tx, id, page[2][i + 1]) then
      Repair.salvage(tx, id)
    end
  end
  return tostring(page[1]) ~= '0' and tostring(page[1]) or nil
end

local function admit(tx, call, class)
  local has_crashed, wakes = call.has_crashed, call.not_before
  call.has_crashed, call.not_before = nil, nil
  if call.fate then return Call.move(tx, call, 'ending') end
  if class == SEATED then return Leaving.requeue(tx, call, true) end
  if class == RUNNING then return Leaving.orphan(tx, call, has_crashed) end
  for _, need in ipairs(call.needs) do
    if not need.held then limit_of(tx, need) end
  end
  if call.conflict and not Conflict.enter(tx, call) then return end
  if wakes then Call.move(tx, call, 'snoozed', wakes) else Admission.advance(tx, call) end
end

function Calls.admit(tx)
  local members = Index.range(tx, ORDER, '', PAGE)
  for _, member in ipairs(members) do
    Index.remove(tx, ORDER, member)
    local call = Call.find(tx, member:sub(ORDER_WIDTH + 1))
    if call and call.state == 'admitting' then Call.attempt(tx, call, admit, member:sub(1, 1)) end
  end
  return members[1] and '0'
end
