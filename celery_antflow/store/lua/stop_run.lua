-- Cancels a run's items. It takes no more input.
-- in:  id, which ('all', 'unbegun', or 'discard' to forget a run that has not started)
-- out: {found}
--! include core

Store.write_even_if_full()
local run = Run.find(input.id)
if run and input.which == 'discard' then
  if run.held then Run.discard(run) end
elseif run and not (run.sealed and Run.is_idle(run)) then
  run.stopped = run.stopped == 'all' and 'all' or input.which
  run.sealed, run.held, run.has_news = true, nil, true
  Run.touch(run)
  Run.sweep(run)
  Run.feed_soon(run)
  Run.complete(run)
end
Store.finish()
return encode({found = run ~= nil})
