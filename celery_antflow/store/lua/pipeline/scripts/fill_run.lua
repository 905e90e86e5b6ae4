-- Opens a run, adds items to it, or puts failed ones back. Safe to send again.
-- in:  id, open (its record, if it may be new), attend (ms for which its client counts as alive),
--      items ({index, call or outcome, and if it has failed `after`, that failure's number}; one
--      that failed in its parts needs neither, since `store_parts` has queued those;
--      nor does one that `is_stale`; one that ran in eager mode has `keys`, and `counts` to add
--      to those of the stages),
--      retrying (ms; more failed items may follow), callbacks ({name, call}), seal (unless the run
--      has another number of items than `total`)
--      payloads: for each item its input, message and payload; then each callback's message
-- out: {run, completed, added (how many items were new)}, {refusal} or {}
local Script = ...
local Util = require('base.util')
local Commit = require('core.commit')
local Backlog = require('pipeline.backlog')
local Keys = require('pipeline.keys')
local Run = require('pipeline.run')
local Split = require('pipeline.split')

local add = Util.add

-- Starts a new item or one that has had this `failure`, or records how it has ended.
local function take_in(tx, run, item, failure, message, payload)
  local keys = failure and failure.keys or item.keys
  if item.call then
    item.call.item.keys = keys or item.call.item.keys
    return Backlog.add(tx, run, item.index, item.call, message)
  end
  local dropped, split = Keys.admit(tx, run, keys), failure and failure.split
  if dropped then
    dropped.stage, dropped.split_stage = failure.stage, failure.split_stage
    if split then Split.delete(tx, run, split) end
    return Run.record(tx, run, item.index, dropped)
  end
  if split then return Split.reopen(tx, run, Split.find(tx, run, split)) end
  Run.record(tx, run, item.index, item.outcome, payload, message, keys)
  for _, count in ipairs(item.counts or Util.NONE) do Run.count(tx, run, unpack(count)) end
end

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
  if input.retrying then
    run.retrying = input.retrying > 0 and math.floor(tx.now + input.retrying) or nil
  end
  local items, total_before = input.items or Util.NONE, run.total or 0
  for i, callback in ipairs(input.callbacks or Util.NONE) do
    Run.set(tx, run, 'call', callback.name, cjson.encode(callback.call))
    Run.set(tx, run, 'resume', callback.name, tx:payload(3 * #items + i))
  end

  for i, item in ipairs(items) do
    local given, message, payload = tx:payload(3 * i - 2), tx:payload(3 * i - 1), tx:payload(3 * i)
    local is_new = not item.after and not run.sealed and item.index == (run.total or 0)
    if is_new then
      add(run, 'total', 1)
      Run.set(tx, run, 'input', item.index, given)
    end
    local failure = item.after and Run.reopen(tx, run, item.index, item.after)
    if is_new or failure then take_in(tx, run, item, failure, message, payload) end
  end

  local total = run.total or 0
  if input.seal and (input.total or total) == total then run.sealed, run.held = true, nil end
  Backlog.feed_soon(tx, run)
  local completed = Run.complete(tx, run)
  Commit.run(tx)
  local added = total - total_before
  return cjson.encode({run = Run.describe(tx, run), completed = completed, added = added})
end
