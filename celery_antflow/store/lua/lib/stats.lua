-- Counters for metrics. Fields are `what` or `what|family`; the hash outlives its last change
-- by a day.

-- A wait is counted under `le<n>` for the first of these bounds, in ms, that it is within.
local WAIT_BOUNDS = {10, 100, 1000, 10000, 60000, 600000, 3600000}
local counts = {}

function Stats.count(field, amount) counts[field] = (counts[field] or 0) + (amount or 1) end

function Stats.count_wait(limit, waited)
  local family, bound = limit.family or limit.id, 'inf'
  for i = #WAIT_BOUNDS, 1, -1 do
    if waited <= WAIT_BOUNDS[i] then bound = WAIT_BOUNDS[i] end
  end
  Stats.count('le' .. bound .. '|' .. family)
  Stats.count('wait_ms|' .. family, math.max(0, math.floor(waited)))
end

-- Mutexes named at run time have no family, and would add fields without end.
local MOST_FIELDS = 5000

local function save_count(field, amount)
  local key = PREFIX .. 'stats'
  local is_new = command('HINCRBY', key, field, amount) == amount
  local what_and_kind = is_new and field:match('^[^|]*|%a+:')
  if what_and_kind and command('HLEN', key) > MOST_FIELDS then
    command('HDEL', key, field)
    command('HINCRBY', key, what_and_kind .. '*', amount)
  end
end

function Stats.save_all()
  if not next(counts) then return end
  for field, amount in pairs(counts) do
    if amount > 0 then save_count(field, amount) end
  end
  command('EXPIRE', PREFIX .. 'stats', 86400)
  counts = {}
end
