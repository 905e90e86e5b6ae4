-- What operators see of some families of limits. Changes nothing.
-- in:  labels
-- out: {now, families}, each {label, keys, size, used, holders, waiting, rate, since}
local Script = ...
local Records = require('base.records')
local Util = require('base.util')
local Limit = require('core.limit')
local Ledger = require('inspect.ledger')

local add = Util.add
-- An idle rate drains with no script running, so no total can be kept of such rates. Where there
-- are more than this many, their sum is estimated from this many.
local SAMPLE = 20

local function add_limit(tx, family, limit, weight)
  local rule = Limit.rule(tx, limit)
  add(family, 'keys', weight)
  add(family, 'size', weight * rule.size)
  add(family, 'used', weight * Ledger.used(limit))
  add(family, 'holders', Ledger.holders(limit))
  add(family, 'waiting', Ledger.waiting(limit))
  if limit.min_rate then add(family, 'rate', weight * rule.rate) end
end

-- They are in order of when they will be empty, so an evenly spaced sample is a fair one.
local function add_idle_rates(tx, family)
  local key = 'buckets:' .. family.label
  local expired = tx:run('ZCOUNT', key, '-inf', tx.now)
  local count = tx:run('ZCARD', key) - expired
  local sampled = math.min(count, SAMPLE)
  for i = 1, sampled do
    local rank = expired + math.floor((i - 0.5) * count / sampled)
    local limit = Limit.find(tx, tx:run('ZRANGE', key, rank, rank)[1])
    if limit and not Limit.is_in_use(limit) then add_limit(tx, family, limit, count / sampled) end
  end
end

local function describe(tx, label)
  local family = Records.find(tx, 'families', label) or {}
  family.label = label
  local oldest = family.waiting and tx:run('ZRANGE', 'family:' .. label, 0, 0, 'WITHSCORES')[2]
  family.since = oldest and tonumber(oldest) / 1000
  local own = Limit.find(tx, label)
  if own and not own.family then
    add_limit(tx, family, own, 1)
    local since = Ledger.waiting_since(tx, own)
    if since then family.since = math.min(family.since or Util.NEVER, since) end
  end
  if label:sub(1, 5) == 'rate:' then add_idle_rates(tx, family) end
  return family
end

function Script.run(tx, input)
  local families = {}
  for i, label in ipairs(input.labels) do families[i] = describe(tx, label) end
  return cjson.encode({now = math.floor(tx.now), families = families})
end
