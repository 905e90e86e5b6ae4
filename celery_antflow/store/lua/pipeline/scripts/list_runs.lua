-- A page of runs: those with items in flight, then the others, newest first.
-- in:  offset, count
-- out: a list of runs
local Script = ...
local Run = require('pipeline.run')

function Script.run(tx, input)
  local found = {}
  local ids = tx:run('ZREVRANGE', 'runs', input.offset, input.offset + input.count - 1)
  local skipped = math.max(0, input.offset - tx:run('ZCARD', 'runs'))
  if #ids < input.count then
    local idle = tx:run(
      'ZREVRANGEBYSCORE', 'idle-runs', '+inf', tx.now, 'LIMIT', skipped, input.count - #ids)
    for _, id in ipairs(idle) do ids[#ids + 1] = id end
  end
  for _, id in ipairs(ids) do
    local run = Run.find(tx, id)
    if run then found[#found + 1] = Run.describe(tx, run) end
  end
  return cjson.encode(found)
end
