-- Short texts that are remembered for a time. They have no TTL, since a Redis that runs short of
-- memory may evict any key that has one. `Upkeep` sweeps them away instead.
local Memory = ...

local TEXTS, EXPIRY = 'memory', 'memory-expiry'
-- A text begins with the time of its end, in this many digits.
local WIDTH, LAST_MOMENT = 13, 9e12

function Memory.get(tx, name)
  local stored = tx:run('HGET', TEXTS, name)
  local ends = stored and tonumber(stored:sub(1, WIDTH))
  return ends and ends > tx.now and stored:sub(WIDTH + 1) or nil
end

function Memory.set(tx, name, text, lasts)
  local ends = string.format('%013.0f', math.min(math.ceil(tx.now + lasts), LAST_MOMENT))
  tx:run('HSET', TEXTS, name, ends .. text)
  tx:run('ZADD', EXPIRY, ends, name)
end

function Memory.forget(tx, name)
  if tx:run('HDEL', TEXTS, name) == 1 then tx:run('ZREM', EXPIRY, name) end
end

-- Returns how many it has forgotten, which is at most `count`.
function Memory.sweep(tx, count)
  local names = tx:run('ZRANGEBYSCORE', EXPIRY, '-inf', tx.now, 'LIMIT', 0, count)
  tx:run_all('HDEL', TEXTS, names)
  tx:run_all('ZREM', EXPIRY, names)
  return #names
end
