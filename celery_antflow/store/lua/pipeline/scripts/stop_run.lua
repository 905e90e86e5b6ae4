-- Cancels a run's items. It takes no more input.
-- in:  id, which ('all', 'unbegun', or 'discard' to forget a run that has not started)
-- out: {found}
local Script = ...
local Commit = require('core.commit')
local Backlog = require('pipeline.backlog')
local Run = require('pipeline.run')

function Script.run(tx, input)
  tx:write_even_if_full()
  local run = Run.find(tx, input.id)
  if run and input.which == 'discard' then
    if run.held then Run.discard(tx, run) end
  elseif run and not (run.sealed and Run.is_idle(run)) then
    run.stopped = run.stopped == 'all' and 'all' or input.which
    run.sealed, run.held, run.has_news = true, nil, true
    Run.touch(tx, run)
    Run.sweep(tx, run.id)
    Backlog.feed_soon(tx, run)
    Run.complete(tx, run)
  end
  Commit.run(tx)
  return cjson.encode({found = run ~= nil})
end
