-- Forgets a failed call.
-- in:  task_id, failed (the time of its failure, so that a later one is spared)
-- out: {found}
local Script = ...
local Commit = require('core.commit')
local Failed = require('policies.failed')

function Script.run(tx, input)
  tx:write_even_if_full()
  local was_found = Failed.forget(tx, input.task_id, input.failed)
  Commit.run(tx)
  return cjson.encode({found = was_found})
end
