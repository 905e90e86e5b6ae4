-- A page of a split's values, or of its failed parts. Changes nothing.
-- in:  from (a number, from 1), count, and either
--      id (the call that joins the parts), for their values and any failures that it allows, or
--      run and split (its key), for the failures
-- out: JSON of {total, failures}, or {} if the split is gone; then each value, or for each failure
--      the message that began its stage
local Script = ...
local Call = require('core.call')
local Run = require('pipeline.run')
local Split = require('pipeline.split')

local PAGE_BYTES = 4 * 1024 * 1024

function Script.run(tx, input)
  local call = input.id and Call.find(tx, input.id)
  local item = call and call.item or {run = input.run, joining = input.split}
  local run = item.joining and Run.find(tx, item.run)
  local split = run and Split.find(tx, run, item.joining)
  if not split then return {'{}'} end

  local total = input.id and split.count or split.failed or 0
  local reply, failures, bytes = {''}, {}, 0
  for number = input.from, math.min(input.from + input.count - 1, total) do
    if bytes > PAGE_BYTES then break end
    local nth = Split.nth(split.key, number)
    if not input.id then
      local failure = Run.get(tx, run, 'failure', nth)
      -- Someone else has retried the item meanwhile.
      if not failure then return {'{}'} end
      failures[#failures + 1] = cjson.decode(failure)
    elseif split.join.item.allows_failures then
      local failure = Run.get(tx, run, 'failure', nth)
      failures[#failures + 1] = failure and cjson.decode(failure) or nil
    end
    reply[#reply + 1] = Run.get(tx, run, input.id and 'value' or 'entry', nth) or ''
    bytes = bytes + #reply[#reply]
  end
  reply[1] = cjson.encode({total = total, failures = failures})
  return reply
end
