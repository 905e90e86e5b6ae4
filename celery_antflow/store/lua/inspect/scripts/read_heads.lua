-- The first line of some stored messages, which has their headers. Changes nothing.
-- in:  calls: for each, its id and whether it has failed
-- out: a line for each, or ''. It stops early after reading many bytes, but gives at least one.
local Script = ...

local MOST_BYTES = 4 * 1024 * 1024

function Script.run(tx, input)
  local heads, bytes = {}, 0
  for i, call in ipairs(input.calls) do
    if bytes > MOST_BYTES then break end
    local message = tx:run('HGET', call.failed and 'failed-messages' or 'messages', call.id) or ''
    heads[i] = message:sub(1, (message:find('\n', 1, true) or 1) - 1)
    bytes = bytes + #message
  end
  return heads
end
