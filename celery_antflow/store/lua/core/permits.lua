-- The life of one need of a call. `need.held` is nil, and then:
--   reserved  its units are set aside, though the call has not started
--   lent      they were set aside, and calls of other lanes may have them for now
--   active    the call has started with them, or has them as its place in a pipeline
--   spent     its rate has been charged, or its place has been left for the next
--
-- The index `holders` has 'r', its order and the call's id for a reservation that may be lent or
-- taken back. Any other holder is there as 'l' (lent) or 'h', and its id.
local Permits = ...
local Index = require('base.index')
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Line = require('core.line')
local Rate = require('core.rate')
local Repair = require('core.repair')
local Fair = require('policies.fair')
local Item = require('pipeline.item')

local NONE, add = Util.NONE, Util.add

function Permits.is_reserved(need) return need.held == 'reserved' or need.held == 'lent' end

function Permits.id_in(member)
  return member:byte() == 114 and Line.id_in(member:sub(2)) or member:sub(2)
end

-- Whether the reservation binds everyone: that of a key, or of running code.
local function is_firm(need) return need.key or need.lane == Line.URGENT end

local function member_of(call, need)
  if need.held == 'lent' then return 'l' .. call.id end
  if need.held == 'active' or is_firm(need) then return 'h' .. call.id end
  return 'r' .. Line.order_at(call, need) .. call.id
end

local function count_lent(tx, limit, need, sign)
  local key = 'lent:' .. limit.id
  add(limit, 'lent', sign)
  if tonumber(tx:run('HINCRBYFLOAT', key, need.lane, sign * need.cost)) < 1e-9 then
    tx:run('HDEL', key, need.lane)
  end
  if not limit.lent then tx:run('DEL', key) end
  Line.reindex(tx, limit, need.lane, Line.first_in(tx, limit, need.lane))
end

-- Adds what the need holds to the limit's counts (`sign` is 1), or takes it off them (-1).
function Permits.count(tx, limit, need, sign)
  local units = sign * need.cost
  add(limit, 'holders', sign)
  if need.held == 'active' then
    add(limit, 'used', units)
    if need.lane == Line.URGENT then add(limit, 'borrowed', units) end
  else
    add(limit, 'reservations', sign)
    if need.held == 'lent' then return count_lent(tx, limit, need, sign) end
    add(limit, 'reserved', units)
    if need.lane == Line.URGENT then add(limit, 'promised', units) end
  end
  -- Fractional costs leave rounding errors.
  if not limit.reservations then
    limit.reserved, limit.promised, limit.last_reserved = nil, nil, nil
  end
  if not limit.holders then limit.used, limit.borrowed, limit.overtaken = nil, nil, nil end
end

local function take_slot(tx, limit)
  if limit.spare_slots then
    add(limit, 'spare_slots', -1)
    local slot = tonumber(tx:run('ZPOPMIN', 'slots:' .. limit.id)[1])
    if slot then return slot end
  end
  add(limit, 'next_slot', 1)
  return limit.next_slot - 1
end

local function return_slot(tx, limit, slot)
  if slot + 1 == limit.next_slot then return add(limit, 'next_slot', -1) end
  add(limit, 'spare_slots', 1)
  tx:run('ZADD', 'slots:' .. limit.id, slot, slot)
end

-- Changes what the need holds: to 'reserved', 'lent', 'active' or nil.
function Permits.set(tx, call, need, held)
  local limit, key, was = Limit.of(tx, need), 'holders:' .. need.id, need.held
  if was and was ~= 'spent' then
    Index.remove(tx, key, member_of(call, need))
    Permits.count(tx, limit, need, -1)
    if need.slot then return_slot(tx, limit, need.slot) end
  end
  need.held, need.slot = held, held == 'active' and take_slot(tx, limit) or nil
  if held then
    local member = member_of(call, need)
    if held == 'reserved' and not is_firm(need) then
      local order = member:sub(2)
      if not limit.last_reserved or limit.last_reserved < order then limit.last_reserved = order end
      Line.note_lane(tx, limit, need.lane)
    end
    Index.add(tx, key, member)
    Permits.count(tx, limit, need, 1)
  end
  if was and not (was == 'reserved' and held == 'active') then
    Limit.unsettle(tx, limit)
  else
    Limit.touch(tx, limit)
  end
end

function Permits.reserve(tx, call, need) Permits.set(tx, call, need, 'reserved') end

-- The need leaves its lane, and gives up its turn unless that is what orders a key.
function Permits.end_turn(tx, call, need, was_served)
  if need.arrived then Fair.end_turn_at_limit(tx, call, need, was_served) end
  if not need.key then need.turn = nil end
  if need.lane ~= Line.URGENT then need.lane = nil end
end

-- The call starts, or enters a stage: its units count from now on.
function Permits.take(tx, call, need)
  if need.per then
    if need.held then Permits.set(tx, call, need, nil) end
    Rate.charge(tx, Limit.of(tx, need), need.cost)
    need.held = 'spent'
  else
    Permits.set(tx, call, need, 'active')
  end
  Permits.end_turn(tx, call, need, true)
  if not need.place then return end
  for _, earlier in ipairs(call.needs) do
    if earlier.until_held == need.id and earlier.held == 'active' then
      Permits.set(tx, call, earlier, nil)
      earlier.held = 'spent'
    end
  end
  if call.item then Item.on_place(tx, call, need) end
end

function Permits.release(tx, call, need)
  if need.held and need.held ~= 'spent' then Permits.set(tx, call, need, nil) end
  Permits.end_turn(tx, call, need)
  need.lane = nil
end

function Permits.release_all(tx, call)
  for i = #call.needs, 1, -1 do Permits.release(tx, call, call.needs[i]) end
end

-- Passes the places that `from` holds to the needs of `to` that name them and say `carry`.
function Permits.carry_over(tx, from, to)
  for _, need in ipairs(to.needs) do
    for _, old in ipairs(need.carry and from.needs or NONE) do
      if old.id == need.id and old.held == 'active' then
        need.held, need.slot, old.held, old.slot = 'active', old.slot, 'spent', nil
        Index.remove(tx, 'holders:' .. need.id, 'h' .. from.id)
        Index.add(tx, 'holders:' .. need.id, 'h' .. to.id)
      end
    end
  end
end

-- The call with the 'first' or the 'last' of the reservations that are not firm, and its need.
function Permits.reserver(tx, limit, which)
  local key = 'holders:' .. limit.id
  local member = Index[which](tx, key, 'r')
  if not member then return nil end
  local call = Call.find(tx, Permits.id_in(member))
  local need = call and Call.need_of(call, limit.id)
  if need and need.held == 'reserved' then return call, need end
  if not call then Repair.salvage(tx, Permits.id_in(member)) end
  Repair.recount(tx, limit)
end
