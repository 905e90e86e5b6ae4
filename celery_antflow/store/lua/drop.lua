-- Drops calls for an operator. What does not fit in this script goes on from a timer.
-- in:  tag (revoke the calls that have it), or line (purge the present waiters of that limit)
-- out: {states} in which the first calls with the tag were, or {waiting}: the line's length before
--! include core

Store.write_even_if_full()
local reply = {}
if input.tag then
  reply.states = {}
  for i, id in ipairs(Call.tagged(input.tag, nil, 32)) do reply.states[i] = Call.find(id).state end
  Call.revoke_tagged(input.tag, 'revoked')
else
  reply.waiting = command('ZCARD', PREFIX .. 'line:' .. input.line)
  Call.purge(input.line, Store.next_number())
end
Store.finish()
return encode(reply)
