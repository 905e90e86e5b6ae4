-- Does a page of the upkeep, for a reader that must be right when no worker is there to do it.
-- in:  timers, to run those that are due as well
-- out: {more}, if some of either is left
local Script = ...
local Commit = require('core.commit')
local Timer = require('core.timer')

function Script.run(tx, input)
  tx:write_even_if_full()
  tx.wants_upkeep = true
  if input.timers then Timer.run_due(tx, true) end
  Commit.run(tx)
  local has_timers = input.timers and tx.meta.due and tx.meta.due <= tx.now
  return cjson.encode({more = (tx.is_behind or has_timers) and true or nil})
end
