-- A sender enters its own calls, just as a worker's exchange would. With none, it is a probe.
-- in:  call or calls; their messages are the payloads
--      confirm or confirm_debounced (the id of an earlier send whose reply was read, or a list)
--      ended (the id of a call that has a result already, and must not be joined), ended_failed
-- out: for `call`, {} or the call that it has joined: {task_id, call_id}
--      for `calls`, {joined}: the same by the id of each call that has joined another
local Script = ...
local Arrival = require('core.arrival')
local Commit = require('core.commit')
local Timer = require('core.timer')
local Tombstones = require('core.tombstones')
local Debounce = require('policies.debounce')
local Merge = require('policies.merge')

local function listed(ids) return type(ids) == 'table' and ids or {ids} end

function Script.run(tx, input)
  local refusal = tx:refusal()
  if refusal then return redis.error_reply(refusal) end

  Tombstones.confirm(tx, listed(input.confirm))
  for _, id in ipairs(listed(input.confirm_debounced)) do Debounce.confirm(tx, id) end
  if input.ended then Merge.close(tx, input.call.merge.tag, input.ended, input.ended_failed) end
  -- There may be no worker to do this, and a call must not conflict with one that has timed out.
  Timer.run_due(tx)

  local calls, joined = input.calls or {input.call}, {}
  Arrival.admit_all(tx, calls, true)
  for _, call in ipairs(calls) do joined[call.id] = call.joined_to end
  Commit.run(tx)
  if input.calls then return cjson.encode({joined = joined}) end
  return cjson.encode(input.call and joined[input.call.id] or {})
end
