-- A pool process says what follows its step. The first word counts, so it can be sent again.
-- in:  id, token (of the call), staged (see Item.stage); ARGV[3] a message, ARGV[4] a payload
-- out: {again}: whether a failure would be tried again
--! include core

Store.write_even_if_full()
local call = Call.find(input.id)
if not (call and call.item and call.token == input.token) then return '{}' end
if not call.item.staged then Item.stage(call, input.staged, ARGV[3], ARGV[4]) end
local again = call.item.staged.error and Item.may_try_again(call)
-- Its worker was given up for dead, but nobody else has started the call.
if call.state ~= 'running' then Call.leave(call, {how = 'done'}) end
Store.finish()
return encode({again = again})
