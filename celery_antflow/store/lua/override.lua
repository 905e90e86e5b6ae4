-- Records an operator's say on a limit or a family, and lets its lines follow.
-- in:  name, and one of: size (with lasts, in ms, if it is to run out), reset, paused (true or false)
-- out: {changed}
--! include core

Store.write_even_if_full()
local OVERRIDES = PREFIX .. 'overrides'
local override = decode(command('HGET', OVERRIDES, input.name) or '{}')
local size, expires, paused = override.size, override.expires, override.paused
-- A bucket has leaked at the old rate until now.
local limit = Limit.find(input.name)
if limit then Limit.touch(limit) end

if input.paused ~= nil then
  override.paused = input.paused or nil
else
  override.size, override.expires = input.size, input.lasts and math.ceil(now + input.lasts)
  if expires then command('ZREM', PREFIX .. 'timers', 'resize:' .. encode({input.name, '0'})) end
end
if next(override) then command('HSET', OVERRIDES, input.name, encode(override))
else command('HDEL', OVERRIDES, input.name) end
Timer.resize(input.name, '0')

-- Calls that lack a per-worker permit are in no line: their workers must look again.
for _, id in ipairs(command('SMEMBERS', PREFIX .. 'workers:')) do Lease.wake(Lease.find(id)) end
Store.finish()
return encode({
  changed = size ~= override.size or expires ~= override.expires or paused ~= override.paused,
})
