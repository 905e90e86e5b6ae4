-- A sender enters its own calls, just as a worker's exchange would. With none, it is a probe.
-- in:  calls; their messages are the payloads
--      confirm and confirm_debounced (the ids of earlier sends whose reply was read)
--      ended (the id of a call that has a result, which the first must not join), ended_failed
-- out: by the id of each call that has joined another, that other's {task_id, call_id}
local Script = ...
local Util = require('base.util')
local Arrival = require('core.arrival')
local Commit = require('core.commit')
local Timer = require('core.timer')
local Tombstones = require('core.tombstones')
local Debounce = require('policies.debounce')
local Merge = require('policies.merge')

local NONE = Util.NONE

function Script.run(tx, input)
  local refusal = tx:refusal()
  if refusal then return redis.error_reply(refusal) end

  local calls, joined = input.calls or NONE, {}
  Tombstones.confirm(tx, input.confirm or NONE)
  for _, id in ipairs(input.confirm_debounced or NONE) do Debounce.confirm(tx, id) end
  if input.ended then Merge.close(tx, calls[1].merge.tag, input.ended, input.ended_failed) end
  -- There may be no worker to do this, and a call must not conflict with one that has timed out.
  Timer.run_due(tx)

  Arrival.admit_all(tx, calls, true)
  for _, call in ipairs(calls) do joined[call.id] = call.joined_to end
  Commit.run(tx)
  return cjson.encode(joined)
end
