-- The parts that have left their split's queue and have not ended, by the id of their call.
--
-- If a part's call loses its record, its split is not told, and the item would wait for that part
-- for ever. So each beat checks a few of these calls.
local Parts = ...
local Call = require('core.call')
local Split = require('pipeline.split')

local PARTS, CHECKED_AT_ONCE = 'parts', 32

function Parts.track(tx, call)
  local item = call.item
  local known = {part = item.part, stage = item.stage, counted = item.counted}
  tx:run('HSET', PARTS, call.id, cjson.encode(known))
end

function Parts.forget(tx, call_id) tx:run('HDEL', PARTS, call_id) end

function Parts.end_lost(tx)
  local found = tx:run('HRANDFIELD', PARTS, CHECKED_AT_ONCE, 'WITHVALUES')
  for i = 1, #found, 2 do
    local call = Call.find(tx, found[i])
    if not (call and call.item) then
      Parts.forget(tx, found[i])
      Split.lose_part(tx, cjson.decode(found[i + 1]))
    end
  end
end
