-- A run's state, and a page of its items that have ended.
-- in:  id, count, from, fields (of each item), order: 'input' (from an index), 'failed' (likewise)
--      or 'ended' (from a position among the endings)
-- out: JSON of {run, outcomes, next} or {}, then the fields of each outcome's item
local Script = ...
local Keys = require('pipeline.keys')
local Run = require('pipeline.run')

local PAGE_BYTES = 4 * 1024 * 1024

function Script.run(tx, input)
  local run = Run.find(tx, input.id)
  if not run then return {'{}'} end

  local indexes = {}
  if input.order == 'ended' then
    indexes = tx:run('LRANGE', Run.key(run, 'run-ended'), input.from, input.from + input.count - 1)
  elseif input.order == 'failed' then
    indexes = tx:run(
      'ZRANGEBYSCORE', Run.key(run, 'run-failed'), input.from, '+inf', 'LIMIT', 0, input.count)
  elseif input.order == 'input' then
    for index = input.from, math.min(input.from + input.count, run.total or 0) - 1 do
      indexes[#indexes + 1] = index
    end
  end

  local parts, outcomes, bytes, cursor = {''}, {}, 0, input.from
  for _, index in ipairs(indexes) do
    if bytes > PAGE_BYTES then break end
    cursor = input.order == 'ended' and cursor + 1 or math.floor(index + 1)
    local stored = Run.get(tx, run, 'outcome', index)
    if stored then
      local outcome = cjson.decode(stored)
      outcome.index, outcome.is_stale = tonumber(index), Keys.is_stale(tx, outcome.keys)
      outcomes[#outcomes + 1] = outcome
      for _, field in ipairs(input.fields) do
        parts[#parts + 1] = Run.get(tx, run, field, index) or ''
        bytes = bytes + #parts[#parts]
      end
    end
  end
  parts[1] = cjson.encode({run = Run.describe(tx, run), outcomes = outcomes, next = cursor})
  return parts
end
