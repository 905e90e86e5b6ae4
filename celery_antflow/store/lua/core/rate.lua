-- How a rate counts what it has admitted.
--
-- With a `burst` it is a leaky bucket, filled to `level` at the time `at`.
--
-- Without one it is strict: no span of `per` seconds admits more than its size. Its `window` lists
-- the time and the amount of recent charges, oldest first. Charges that come close together share
-- an entry, which has the time of the last. So the record stays small, and units come back a little
-- late but never early. An adaptive rate that has had to slow down has a bucket as well.
local Rate = ...
local Util = require('base.util')
local Limit = require('core.limit')
local Adaptive = require('policies.adaptive')

local NONE, add = Util.NONE, Util.add
-- A backlog gets at least 32/33 of a strict rate.
local ENTRIES = 32
local TEN_MINUTES = 600000
-- Ten years. Whatever a rate is charged, its record goes in the end.
local LONGEST_DEBT = 3.2e11

-- Adds `rate` (units in each period), `span` (the window's length in ms) and `leak` (units in a
-- ms).
function Rate.complete_rule(rule, limit)
  rule.span = limit.per * 1000
  if rule.size > 0 and rule.overridden then
    -- An operator's rate below 1 spaces calls out.
    rule.largest = math.min(limit.burst or Util.NEVER, math.max(rule.size, 1))
    rule.span = rule.span / math.min(rule.size, 1)
  elseif rule.size > 0 then
    rule.largest = limit.burst or rule.size
  end
  rule.capacity, rule.rate = rule.largest, rule.size
  if limit.learned and limit.learned.rate < rule.size then
    -- A burst on top of the learned rate would only be refused again, so calls are spread out.
    rule.rate = limit.learned.rate
    rule.capacity = math.min(rule.capacity, math.max(rule.rate / math.max(limit.per, 1) / 10, 2))
  end
  -- A bucket drains even while its rate is 0.
  rule.leak = (rule.rate > 0 and rule.rate or math.max(limit.size, 1)) / (limit.per * 1000)
end

function Rate.set_level(tx, limit, level)
  limit.level = level > 1e-9 and level or nil
  limit.at = limit.level and string.format('%.3f', tx.now)
end

local function drop_entry(limit)
  local window = limit.window
  table.remove(window, 1)
  add(limit, 'spent', -table.remove(window, 1))
  if not window[1] then limit.window, limit.spent, limit.entry_ends = nil, nil, nil end
end

-- Brings a record that has just been read up to the present.
function Rate.drain(tx, limit)
  local rule = Limit.rule(tx, limit)
  if limit.level then
    Rate.set_level(tx, limit, limit.level - math.max(0, tx.now - tonumber(limit.at)) * rule.leak)
  end
  while limit.window and limit.window[1] + rule.span <= tx.now do drop_entry(limit) end
end

-- The units that count against it now.
function Rate.used(limit) return limit[limit.burst and 'level' or 'spent'] or 0 end

local function add_entry(tx, limit, amount)
  local window = limit.window or {}
  local count = #window
  if count == 0 or (tx.now >= limit.entry_ends and count <= 2 * ENTRIES) then
    count = count + 2
    window[count], limit.entry_ends = 0, math.floor(tx.now + limit.per * 1000 / ENTRIES)
  end
  -- Rounded up to what cjson can keep.
  window[count - 1] = math.max(math.ceil(tx.now * 10) / 10, window[count - 1] or 0)
  window[count], limit.window = window[count] + amount, window
  add(limit, 'spent', amount)
end

-- A refund comes off the entry that has its charge, or if that is not known, off the newest.
local function refund(tx, limit, amount, charged_at)
  local window = limit.window or NONE
  if charged_at and charged_at + Limit.rule(tx, limit).span <= tx.now then return end
  for i = #window, 2, -2 do
    if not charged_at or i == 2 or window[i - 3] < charged_at then
      local part = math.min(amount, window[i])
      window[i], amount = window[i] - part, amount - part
      add(limit, 'spent', -part)
    end
  end
end

function Rate.charge(tx, limit, amount, charged_at)
  if limit.burst or limit.learned then
    local fullest = Limit.rule(tx, limit).leak * LONGEST_DEBT
    Rate.set_level(tx, limit, math.min((limit.level or 0) + amount, fullest))
  end
  if not limit.burst then
    if amount > 0 then add_entry(tx, limit, amount) else refund(tx, limit, -amount, charged_at) end
  end
  if limit.learned and amount > 0 then Adaptive.climb(tx, limit, amount) end
  Limit.unsettle(tx, limit)
end

-- Nobody is admitted for `pause` ms.
function Rate.hold_back(tx, limit, pause)
  local ends = math.ceil(tx.now + math.min(pause, LONGEST_DEBT))
  limit.resume_at = math.max(limit.resume_at or 0, ends)
end

-- A deploy declares the rate otherwise. What it has admitted still counts.
function Rate.convert(tx, limit, need)
  local used = Rate.used(limit)
  if not need.min_rate then limit.learned = nil end
  if need.burst and not limit.burst then
    limit.window, limit.spent, limit.entry_ends = nil, nil, nil
    Rate.set_level(tx, limit, used)
  elseif limit.burst and not need.burst and used > 0 then
    add_entry(tx, limit, used)
  end
end

-- Milliseconds until `units` fit. The bucket may then hold `spare` units.
function Rate.delay(tx, limit, rule, spare, units)
  local delay = math.max(0, (limit.resume_at or 0) - tx.now)
  if limit.burst or limit.learned then
    delay = math.max(delay, ((limit.level or 0) - spare) / rule.leak)
  end
  local window = limit.window or NONE
  local excess = (limit.spent or 0) + units - rule.largest * (1 + 1e-12) - 1e-9
  for i = 1, #window, 2 do
    if excess <= 0 then break end
    excess, delay = excess - window[i + 1], math.max(delay, window[i] + rule.span - tx.now)
  end
  return delay
end

-- When the record of an idle rate will have nothing left to say, or nil if that is so now.
function Rate.empty_at(tx, limit)
  local rule, now = Limit.rule(tx, limit), tx.now
  local ends = math.max(
    limit.level and now + limit.level / rule.leak or 0,
    limit.spent and limit.window[#limit.window - 1] + rule.span or 0,
    limit.resume_at or 0,
    limit.learned and limit.learned.at + math.max(TEN_MINUTES, rule.span) or 0)
  return ends > now and math.ceil(ends) or nil
end
