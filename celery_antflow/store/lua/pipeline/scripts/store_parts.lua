-- Puts a page of parts in the queue of a split, where none starts yet. Safe to send again.
-- in:  parts ({position, number, call}; their messages are the payloads), and either
--      id, token (of the call that splits an item) and count (of all its parts), or
--      run, index and after (a failed item, and the number of its failure)
-- out: {stored}, which is false if the item has moved on; or {refusal}
local Script = ...
local Call = require('core.call')
local Commit = require('core.commit')
local Item = require('pipeline.item')
local Run = require('pipeline.run')
local Split = require('pipeline.split')

function Script.run(tx, input)
  local refusal = tx:refusal()
  if refusal then return cjson.encode({refusal = refusal}) end

  local run, split
  if input.token then
    local call = Call.find(tx, input.id)
    local is_current = call and call.item and call.token == input.token
      and not Item.has_finished(call)
    run = is_current and Item.run_of(tx, call.item)
    split = run and not Item.cancellation(tx, run, call.item.keys, call)
      and Split.prepare(tx, run, call, input.count)
  else
    run = Run.find(tx, input.run)
    local outcome = run and Run.failure(tx, run, input.index, input.after)
    split = outcome and Split.find(tx, run, outcome.split)
  end

  for i, part in ipairs(split and input.parts or {}) do
    Split.queue(tx, run, split, part.position, part.number, part.call, tx:payload(i))
  end
  Commit.run(tx)
  return cjson.encode({stored = split and true or false})
end
