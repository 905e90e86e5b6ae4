-- A limit's record, the size that counts once operators have had their say, and what fits in it.
--
--   used          units of calls that have started; only this must never pass the size
--   reserved      units set aside for calls that have not started
--   holders       how many calls have units, in use or reserved
--   reservations  how many of those have not started
--   waiting       how many calls stand in its line, and `urgent` in its line of running code
--   last_reserved no reservation is further back than this order
--   changed       monitoring has yet to catch up with it; see `inspect/ledger.lua`
--
-- A rate has `per`. It has no `used`, since a start charges it and nothing is given back.
local Limit = ...
local Records = require('base.records')
local Util = require('base.util')
local Rate = require('core.rate')
local Repair = require('core.repair')
local Ledger = require('inspect.ledger')
local Override = require('policies.override')

local NEVER, NONE = Util.NEVER, Util.NONE

-- Fractional costs leave rounding errors.
local function tolerance(size) return 1e-9 + size * 1e-12 end

-- What applies to the limit now:
--   size      the operator's size, or else the declared one
--   largest   the largest cost that can ever fit
--   capacity  the most units that fit at once; 0 while the limit is paused
function Limit.rule(tx, limit)
  local rule = tx.rules[limit.id]
  if rule then return rule end
  local override = tx.meta.overrides and Override.of(tx, limit) or NONE
  local size = override.size or limit.size
  rule = {
    size = size, largest = size, capacity = size,
    paused = override.paused, overridden = override.size and true,
  }
  if limit.per then Rate.complete_rule(rule, limit) end
  if rule.paused then rule.capacity, rule.largest = 0, 0 end
  tx.rules[limit.id] = rule
  return rule
end

function Limit.touch(tx, limit) Records.touch(tx, 'limit:', limit.id) end

-- Has the limit's lines looked at before the script ends, since they may be able to move.
function Limit.unsettle(tx, limit)
  Records.touch(tx, 'limit:', limit.id)
  local unsettled = tx.unsettled
  if (limit.waiting or limit.urgent or limit.wanted_by) and not unsettled[limit] then
    unsettled[limit], unsettled[#unsettled + 1] = true, limit
  end
end

function Limit.find(tx, id)
  local limit, is_fresh = Records.find(tx, 'limit:', id)
  if not limit or type(limit.size) ~= 'number' then return nil end
  if is_fresh and limit.per then Rate.drain(tx, limit) end
  tx.limits[id] = limit
  return limit
end

-- A record for the limit that a need names, which is not stored.
function Limit.blank(need)
  return {
    id = need.id, family = need.family, size = need.size, per = need.per, burst = need.burst,
    min_rate = need.min_rate, per_call = need.per_call,
  }
end

function Limit.of(tx, need)
  local limit = tx.limits[need.id] or Limit.find(tx, need.id)
  if limit then return limit end
  limit = Records.put(tx, 'limit:', Limit.blank(need))
  -- An idle limit has no record. One that has holders or waiters has lost it.
  local holders, line = tx.prefix .. 'holders:' .. need.id, tx.prefix .. 'line:' .. need.id
  if redis.call('EXISTS', holders, line) > 0 then
    tx:report('record of ' .. need.id)
    Repair.recount(tx, limit)
  end
  return limit
end

-- The limit's size has changed, so what was set aside for its cost may fit now.
function Limit.review(tx, limit)
  tx.rules[limit.id] = nil
  limit.review = limit.waiting and true
  Limit.unsettle(tx, limit)
end

-- Makes the size that a need declares the limit's own, and returns the limit.
function Limit.declare(tx, need)
  need.cost = need.cost or 1
  local limit = Limit.of(tx, need)
  local is_same = limit.size == need.size and limit.per == need.per and limit.burst == need.burst
  if is_same and limit.min_rate == need.min_rate then return limit end
  if limit.per and need.per then Rate.convert(tx, limit, need) end
  limit.size, limit.per, limit.burst = need.size, need.per, need.burst
  limit.min_rate = need.min_rate
  Limit.review(tx, limit)
  return limit
end

-- Whether the cost can never fit: 'declared' if the code's own size is too small, and 'operator'
-- if only an operator's is.
function Limit.misfit(tx, limit, cost)
  local largest = Limit.rule(tx, limit).largest
  if largest == 0 or cost <= largest + tolerance(largest) then return nil end
  local declared = limit.burst or limit.size
  return declared > 0 and cost > declared + tolerance(declared) and 'declared' or 'operator'
end

-- Milliseconds until `cost` fits beside the units in use and `reserved` more: 0 now, and NEVER
-- without a release.
function Limit.delay(tx, limit, reserved, cost)
  local rule = tx.rules[limit.id] or Limit.rule(tx, limit)
  -- While an adaptive rate is low, a cost above its capacity goes alone.
  local room = math.max(rule.capacity, math.min(cost, rule.largest))
  local spare = room - (limit.used or 0) - (reserved or 0) - cost + tolerance(room)
  if spare < 0 or rule.capacity == 0 then return NEVER end
  return limit.per and Rate.delay(tx, limit, rule, spare, (reserved or 0) + cost) or 0
end

function Limit.is_in_use(limit) return limit.holders or limit.waiting or limit.urgent end

local function save(tx, limit)
  if not (limit.waiting or limit.reservations) then
    limit.lane, limit.mixed, limit.review = nil, nil, nil
  end
  Ledger.mark(tx, limit)
  if Limit.is_in_use(limit) then return end
  if limit.due then tx:run('ZREM', 'timers', 'settle:' .. limit.id) end
  if limit.spare_slots then tx:run('DEL', 'slots:' .. limit.id) end
  if limit.turns then tx:run('DEL', 'turns:' .. limit.id) end
  limit.due, limit.spare_slots, limit.turns, limit.clocks = nil, nil, nil, nil
  if not (limit.per and Rate.empty_at(tx, limit)) then
    if limit.waits then Ledger.count_waits(tx, limit) end
    Records.delete(tx, 'limit:', limit.id)
  end
end

function Limit.save_all(tx) Records.each_changed(tx, 'limit:', save) end
