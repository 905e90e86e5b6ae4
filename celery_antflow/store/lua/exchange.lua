-- One round trip of a worker's gate: all its leaves, enters and claims since the last.
-- in:  lease, batch (a number that grows), slots (free for claims), routes (when they change),
--      confirm (ids the broker will not deliver again), leave, bury (dead pool processes),
--      revoke (tags), enter (calls; their messages are ARGV[3] on),
--      audit (after a broken connection: the token of each call that the worker has, by id)
-- out: JSON of {entered, claims, news, more, seats, due, refusal, disowned} or {lost}, then the
--      messages of the claims that say `attached`
-- A batch sent again gets the same reply and changes nothing.
--! include core

local function with_messages(encoded, claims)
  local parts = {encoded}
  for _, claim in ipairs(claims) do
    if claim.attached then parts[#parts + 1] = Call.message(claim.id) end
  end
  return parts
end

local lease = Lease.find(input.lease)
if not lease then return {encode({lost = true})} end
local reply_key = PREFIX .. 'lease:' .. lease.id .. ':reply'
if input.batch <= (lease.batch or 0) then
  local encoded = command('GET', reply_key)
  return with_messages(encoded, decode(encoded).claims)
end

local refusal = input.enter and Store.refusal()
if refusal or not input.enter then Store.write_even_if_full() end
lease.batch = input.batch
Lease.touch(lease)
if input.routes then Lease.set_routes(lease, input.routes) end

for _, id in ipairs(input.confirm or {}) do
  local call = Call.find(id)
  if call and not call.copied then
    call.unacked = nil
    Call.touch(call)
  elseif not call and command('GET', PREFIX .. 'tombstone:' .. id) == '0' then
    command('DEL', PREFIX .. 'tombstone:' .. id)
  end
end

for _, leave in ipairs(input.leave or {}) do
  local call = Call.find(leave.id)
  if call and call.token == leave.token then Call.leave(call, leave) end
end

local disowned = input.audit and Lease.audit(lease, input.audit)

for _, child in ipairs(input.bury or {}) do
  local id = command('HGET', PREFIX .. 'children', child)
  if id then Lease.close(Lease.find(id)) end
end

Line.settle_all()
Timer.run_due()

local entered, is_fresh = {}, {}
for i, call in ipairs(not refusal and input.enter or {}) do
  local original = Call.find(call.id)
  entered[i] = not original and command('EXISTS', PREFIX .. 'tombstone:' .. call.id) == 0
  if entered[i] then
    is_fresh[call.id] = true
    Call.enter(call, ARGV[i + 2])
  elseif original then
    -- Where there was one copy there may be another.
    original.copied, original.unacked = true, call.unacked
    Call.touch(original)
  else
    command('SET', PREFIX .. 'tombstone:' .. call.id, 1, 'XX', 'KEEPTTL')
  end
end

for _, tag in ipairs(input.revoke or {}) do Call.revoke_tagged(tag, 'revoked') end

-- Claims come before the urgent lines, so a block overtakes only calls that cannot start.
Line.settle_all()
local claimed, more = {}, false
if lease.routes then claimed, more = Ready.claim(lease, input.slots) end
Lease.listen(lease, lease.routes ~= nil and not more)
if more then Ready.pass_on(lease) end
Store.settle()
for _, call in ipairs(Lease.take_handed(lease)) do claimed[#claimed + 1] = call end
if lease.routes then
  for _, call in ipairs(Call.claim_endings(lease)) do claimed[#claimed + 1] = call end
end
Lease.forget_wake(lease)

local claims = {}
for i, call in ipairs(claimed) do
  claims[i] = Call.grant(call)
  claims[i].attached = not is_fresh[call.id] or nil
end
local reply = {
  entered = entered, claims = claims, news = Call.take_news(lease), more = more,
  seats = lease.seats, refusal = refusal, disowned = disowned,
}
reply.due = Store.finish(lease)
local encoded = encode(reply)
command('SET', reply_key, encoded)
return with_messages(encoded, claims)
