-- The item that a call stands for, for a stage's callbacks. Changes nothing.
-- in:  id (of the call)
-- out: JSON of {index, part, failure}, or {} if the call is over; then the item as it was given,
--      and after a failure its error and the message that began its stage
local Script = ...
local Call = require('core.call')
local Item = require('pipeline.item')
local Run = require('pipeline.run')
local Split = require('pipeline.split')

function Script.run(tx, input)
  local call = Call.find(tx, input.id)
  local item = call and call.item
  local run = item and Item.run_of(tx, item)
  if not run then return {'{}'} end
  local part, failure = item.part, item.failure
  local index = part and Split.find(tx, run, part.split).index or item.index
  return {
    cjson.encode({index = index, part = part and part.number - 1, failure = failure}),
    Run.get(tx, run, 'input', index) or '',
    failure and Item.get(tx, item, 'error') or '',
    failure and Item.get(tx, item, 'entry') or '',
  }
end
