-- Asks for permits for a `with` block or a direct call, or says how that request stands.
-- in:  lease, open (as for beat), call, once (leave the line if the permits are not free now)
-- out: {grant} or {waiting = {limit, size, retry_after}}, with {due}; or {lost}
--! include core

local call = Call.find(input.call.id)
local lease = Lease.find(input.lease)
local record = lease or input.open
if not record then return encode({lost = true}) end

-- A full store still serves the blocks of running tasks: it empties only as those finish.
if call or input.call.task_id or record.child or record.routes then
  Store.write_even_if_full()
else
  local refusal = Store.refusal()
  if refusal then return redis.error_reply(refusal) end
end
lease = lease or Lease.open(input.open)

Lease.asking = input.call.id
if not call then
  call = input.call
  call.seat = lease.id
  Lease.own(lease, call)
  Call.enter(call)
end
Store.settle()

local reply = {}
if call.fate or call.state == 'running' then
  reply.grant = Call.grant(call)
else
  local limit = Call.blocker(call)
  local rule = Limit.rule(limit)
  reply.waiting = {limit = limit.id, size = rule.size}
  local cost = Permits.need_of(call, limit.id).cost
  if limit.per and Limit.delay(limit, 0, cost) ~= NEVER then
    local ahead = ((limit.urgent or 0) + (limit.waiting or 0) - 1) * cost
    reply.waiting.retry_after = Limit.delay(limit, 0, cost) + ahead / rule.leak
  end
  if input.once then Call.remove(call) end
end
reply.due = Store.finish(lease)
return encode(reply)
