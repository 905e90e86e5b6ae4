-- Asks for permits for a `with` block or a direct call, or says how that request stands.
-- in:  lease, open (as for beat), call, once (leave the line if the permits are not free now)
-- out: {grant} or {waiting = {limit, size, retry_after}}, with {due}; or {lost}
local Script = ...
local Commit = require('core.commit')
local Holds = require('workers.holds')
local Lease = require('workers.lease')

function Script.run(tx, input)
  local lease = Lease.find(tx, input.lease)
  if not lease and not input.open then return '{"lost":true}' end
  if Holds.is_served_when_full(tx, input, lease or input.open) then
    tx:write_even_if_full()
  else
    local refusal = tx:refusal()
    if refusal then return redis.error_reply(refusal) end
  end
  lease = lease or Lease.open(tx, input.open)
  local reply = Holds.ask(tx, input, lease)
  reply.due = Commit.run(tx, lease)
  return cjson.encode(reply)
end
