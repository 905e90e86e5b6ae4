-- A limit's record, its size after an operator's say, and the arithmetic of fitting.
--
-- used      units granted, to calls that have started or not
-- active    units of calls that have started; only this must never pass the size
-- borrowed  units of blocks that jumped the line
-- A rate (it has `per`) is a leaky bucket at `level`. Its `used` units are passes: leave to go
-- on to the next limit, charged only when the call starts.

local limits, rules, changed_limits = {}, {}, {}
local has_overrides

local function override_of(limit)
  if has_overrides == nil then has_overrides = command('EXISTS', PREFIX .. 'overrides') == 1 end
  local merged = {}
  if not has_overrides then return merged end
  local found = command('HMGET', PREFIX .. 'overrides', limit.family or limit.id, limit.id)
  for i = 1, 2 do
    local override = found[i] and decode(found[i]) or {}
    merged.paused = merged.paused or override.paused
    if override.size and (override.expires or NEVER) > now then merged.size = override.size end
  end
  return merged
end

-- size: what counts now; capacity: the most that fits at once; leak: a rate's units for each ms.
function Limit.rule(limit)
  local rule = rules[limit.id]
  if rule then return rule end
  local override = override_of(limit)
  local size = override.size or limit.size
  rule = {size = size, capacity = size, paused = override.paused, overridden = override.size and true}
  if limit.per then
    -- A bucket drains even while its rate is 0.
    rule.leak = (size > 0 and size or math.max(limit.size, 1)) / (limit.per * 1000)
    if size > 0 and override.size then
      -- An operator's rate below 1 spaces calls out, and does not fail them as too costly.
      rule.capacity = math.min(limit.burst or NEVER, math.max(size, 1))
    elseif size > 0 then
      rule.capacity = limit.burst or size
    end
  end
  if override.paused then rule.capacity = 0 end
  rules[limit.id] = rule
  return rule
end

function Limit.forget_rules()
  rules, has_overrides = {}, nil
end

function Limit.touch(limit) changed_limits[limit.id] = limit end

function Limit.find(id)
  local limit = limits[id]
  if limit == nil then
    local stored = command('GET', PREFIX .. 'limit:' .. id)
    limit = stored and decode(stored) or false
    limits[id] = limit
    if limit then
      limit.id = id
      if limit.level then
        add(limit, 'level', -math.max(0, now - tonumber(limit.at)) * Limit.rule(limit).leak)
      end
    end
  end
  return limit or nil
end

-- Makes the size that a need declares the limit's own. True if that changed it.
function Limit.declare(limit, need)
  if limit.size == need.size and limit.per == need.per and limit.burst == need.burst then
    return false
  end
  limit.size, limit.per, limit.burst = need.size, need.per, need.burst
  rules[limit.id] = nil
  Limit.touch(limit)
  return true
end

function Limit.of(need)
  local limit = Limit.find(need.id)
  if not limit then
    limit = {id = need.id, family = need.family, size = need.size, per = need.per, burst = need.burst}
    limits[need.id] = limit
  end
  return limit
end

function Limit.never_fits(limit, cost)
  local capacity = Limit.rule(limit).capacity
  return capacity > 0 and cost > capacity + 1e-9
end

-- Milliseconds until `cost` fits beside `taken` units: 0 now, NEVER without a release.
function Limit.delay(limit, taken, cost)
  local rule = Limit.rule(limit)
  local spare = rule.capacity - (taken or 0) - cost + 1e-9
  if spare < 0 or rule.capacity == 0 then return NEVER end
  if not limit.per then return 0 end
  return math.max(0, ((limit.level or 0) - spare) / rule.leak, (limit.resume_at or 0) - now)
end

function Limit.charge(limit, amount)
  add(limit, 'level', amount)
  Limit.touch(limit)
end

local NO_LINE, TEN_YEARS = 9e15, 3.2e11

-- Keeps `limits` in order of the longest wait.
local function list_limit(limit)
  local arrival = NO_LINE
  for line, count in pairs({line = limit.waiting, urgent = limit.urgent}) do
    local head = count and command('ZRANGE', PREFIX .. line .. ':' .. limit.id, 0, 0)[1]
    if head then arrival = math.min(arrival, tonumber(head:sub(1, 16))) end
  end
  arrival = digits(arrival)
  if limit.listed ~= arrival then
    limit.listed = arrival
    command('ZADD', PREFIX .. 'limits', arrival, limit.id)
  end
end

local function retire_limit(limit)
  if limit.listed then command('ZREM', PREFIX .. 'limits', limit.id) end
  if limit.timed then command('ZREM', PREFIX .. 'timers', 'settle:' .. limit.id) end
  if limit.spare_slots then command('DEL', PREFIX .. 'slots:' .. limit.id) end
  limit.listed, limit.timed, limit.spare_slots, limit.next_slot = nil, nil, nil, nil
end

-- Milliseconds for which an idle rate's record must be kept.
local function keep_bucket(limit)
  local life = math.max(
    (limit.level or 0) / Limit.rule(limit).leak, (limit.resume_at or 0) - now)
  if life <= 0 then return 0 end
  -- Rounded up by some seconds, so that a busy bucket is seldom listed anew.
  local empty_at = (math.floor((now + math.min(life, TEN_YEARS)) / 5000) + 1) * 5000
  if limit.empty_at ~= empty_at then
    limit.empty_at = empty_at
    local buckets = PREFIX .. 'buckets'
    command('ZADD', buckets, empty_at, limit.id)
    for _, id in ipairs(command('ZRANGEBYSCORE', buckets, 0, now, 'LIMIT', 0, 4)) do
      command('ZREM', buckets, id)
    end
    local remaining = math.ceil(empty_at - now)
    if command('PTTL', buckets) < remaining then command('PEXPIRE', buckets, remaining) end
  end
  return math.ceil(empty_at - now)
end

function Limit.save_all()
  for id, limit in pairs(changed_limits) do
    local key = PREFIX .. 'limit:' .. id
    local in_use = limit.holders or limit.waiting or limit.urgent
    if in_use then list_limit(limit) else retire_limit(limit) end
    local life = not in_use and limit.per and keep_bucket(limit) or 0
    limit.at = limit.level and string.format('%.3f', now)
    limit.id = nil
    if in_use then command('SET', key, encode(limit))
    elseif life > 0 then command('SET', key, encode(limit), 'PX', life)
    else command('DEL', key) end
    limit.id = id
  end
  changed_limits = {}
end
