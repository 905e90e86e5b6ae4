-- The process that ran a step says what follows it. Only the first such report of a call counts,
-- so this is safe to send again.
-- in:  id, token (of the call), report (see Item.keep_report); a message and a value as payloads
-- out: {again}: whether a failure would be tried again
local Script = ...
local Call = require('core.call')
local Commit = require('core.commit')
local Leaving = require('core.leaving')
local Item = require('pipeline.item')

function Script.run(tx, input)
  tx:write_even_if_full()
  local call = Call.find(tx, input.id)
  if not (call and call.item and call.token == input.token) then return '{}' end
  if not Item.has_finished(call) then
    Item.keep_report(tx, call, input.report, tx:payload(1), tx:payload(2))
  end
  local again = call.item.staged.error and Item.may_try_again(tx, call)
  -- The call's worker was taken for dead, so no leave will come. Nobody else has started the call.
  if call.state ~= 'running' then Leaving.finish(tx, call, {}) end
  Commit.run(tx)
  return cjson.encode({again = again or false})
end
