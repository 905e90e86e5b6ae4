-- Drops calls for an operator. What does not fit in this script goes on from a timer.
-- in:  tag (revoke the calls that have it), or line (purge the present waiters of that limit)
-- out: {waiting}: for a line, its length before
--! include core

Store.write_even_if_full()
local waiting
if input.tag then
  Call.revoke_tagged(input.tag, 'revoked')
else
  waiting = command('ZCARD', PREFIX .. 'line:' .. input.line)
  Call.purge(input.line, Store.next_number(), 0)
end
Store.finish()
return encode({waiting = waiting})
