-- A page of runs: those with items in flight, then the others, newest first.
-- in:  offset, count
-- out: a list of runs
--! include core

local found = {}
local ids = command('ZREVRANGE', Run.ACTIVE, input.offset, input.offset + input.count - 1)
local skipped = math.max(0, input.offset - command('ZCARD', Run.ACTIVE))
if #ids < input.count then
  local idle = command('ZREVRANGEBYSCORE', Run.IDLE, '+inf', now, 'LIMIT', skipped, input.count - #ids)
  for _, id in ipairs(idle) do ids[#ids + 1] = id end
end
for _, id in ipairs(ids) do
  local run = Run.find(id)
  if run then found[#found + 1] = Run.describe(run) end
end
return encode(found)
