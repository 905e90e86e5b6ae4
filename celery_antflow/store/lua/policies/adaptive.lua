-- A rate that finds its own level. Its record has `min_rate`, and while it is below its ceiling,
-- `learned`:
--   rate      what it admits now, in units for each period
--   refused   the rate at which it was last refused
--   progress  how much it has admitted since, in rounds
--   calm_at   until then, a further refusal is taken to be part of the last one
--   at        when it last changed; a rate that lies idle for long forgets what it has learned
--
-- A round is the limit's period, but at least a second and at most a minute. Progress is counted
-- in what was admitted and not in time, so a rate that nobody uses does not climb.
local Adaptive = ...
local Limit = require('core.limit')
local Rate = require('core.rate')

-- A refusal soon after the last one means that the rate is far too high, and it falls further.
local SOON, BIG_FALL, SMALL_FALL = 1.5, 0.6, 0.85
-- Calls that were already on their way are refused too, for about this many rounds.
local MOMENT = 0.25

local function round_seconds(limit) return math.min(math.max(limit.per, 1), 60) end

-- The share by which the rate grows in a round. It is small near the rate that was refused, and
-- larger the longer no refusal comes, in case the service now allows more.
local function growth(learned)
  local share = math.min(0.01 + 0.0004 * learned.progress ^ 2, 0.25)
  return learned.rate < 0.8 * learned.refused and math.max(share, 0.1) or share
end

-- The service has refused a call, and nobody is admitted for `pause` ms.
function Adaptive.fall(tx, limit, pause)
  local last, rate = limit.learned, Limit.rule(tx, limit).rate
  if rate == 0 or (last and tx.now < last.calm_at) then return end
  local fall = last and last.progress >= SOON and SMALL_FALL or BIG_FALL
  limit.learned = {
    rate = math.max(rate * fall, limit.min_rate), refused = rate, progress = 0,
    at = tx.whole_now,
    calm_at = math.ceil(tx.now + pause + MOMENT * round_seconds(limit) * 1000),
  }
  tx.rules[limit.id] = nil
  -- The bucket is smaller now. It starts full, so that the next call waits one interval.
  Rate.set_level(tx, limit, Limit.rule(tx, limit).capacity)
end

-- `amount` units have been admitted.
function Adaptive.climb(tx, limit, amount)
  local learned = limit.learned
  -- One large cost says no more about the service than one round does.
  local rounds = math.min(amount / learned.rate * limit.per / round_seconds(limit), 1)
  learned.progress, learned.at = learned.progress + rounds, tx.whole_now
  learned.rate = learned.rate * math.exp(growth(learned) * rounds)
  if learned.rate >= Limit.rule(tx, limit).size then limit.learned = nil end
  tx.rules[limit.id] = nil
end
