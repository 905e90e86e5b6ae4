-- Opens a run, adds items to it, or puts failed ones back. Safe to send again.
-- in:  id, open (its record, if it may be new), attend (ms for which its client counts as alive),
--      items ({index, call or outcome, and for a failed one `after`, its failure's number}; one that
--      failed in its parts needs neither call nor outcome, since `store_parts` has queued those;
--      one whose parts ran in eager mode has `counts`, to add to those of the stages),
--      retrying (ms; more failed items may follow), callback (the record of on_complete), seal
--      payloads: the callback's message; then for each item its input, message and payload
-- out: {run, completed}, {refusal} or {}
local Script = ...
local Util = require('base.util')
local Commit = require('core.commit')
local Run = require('pipeline.run')
local Split = require('pipeline.split')

local add = Util.add

function Script.run(tx, input)
  local refusal = input.items and tx:refusal()
  if refusal then return cjson.encode({refusal = refusal}) end
  tx:write_even_if_full()

  local run = Run.find(tx, input.id)
  if run and input.open and (run.sealed or run.pipeline ~= input.open.pipeline) then
    Commit.run(tx)
    return cjson.encode({run = Run.describe(tx, run)})
  end
  run = run or input.open and Run.open(tx, input.open)
  if not run then
    Commit.run(tx)
    return '{}'
  end
  Run.touch(tx, run)
  if input.attend then run.attended = math.floor(tx.now + input.attend) end
  if input.retrying then run.retrying = input.retrying > 0 and math.floor(tx.now + input.retrying) or nil end
  if input.callback then
    Run.set(tx, run, 'call', 'complete', cjson.encode(input.callback))
    Run.set(tx, run, 'resume', 'complete', tx:payload(1))
  end

  for i, item in ipairs(input.items or {}) do
    local given, message, payload = tx:payload(3 * i - 1), tx:payload(3 * i), tx:payload(3 * i + 1)
    local is_new = not item.after and not run.sealed and item.index == (run.total or 0)
    if is_new then
      add(run, 'total', 1)
      Run.set(tx, run, 'input', item.index, given)
    end
    local failure = item.after and Run.reopen(tx, run, item.index, item.after)
    if failure and failure.split then
      Split.reopen(tx, run, Split.find(tx, run, failure.split))
    elseif is_new or failure then
      if item.call then Run.queue(tx, run, item.index, item.call, message)
      else Run.record(tx, run, item.index, item.outcome, payload, message) end
      for _, count in ipairs(item.counts or {}) do Run.count(tx, run, unpack(count)) end
    end
  end

  if input.seal then run.sealed, run.held = true, nil end
  Run.feed_soon(tx, run)
  local completed = Run.complete(tx, run)
  Commit.run(tx)
  return cjson.encode({run = Run.describe(tx, run), completed = completed})
end
