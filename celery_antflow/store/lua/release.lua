-- Gives back a hold's permits, or takes it out of its line.
-- in:  lease, id
-- out: {held}: whether the store still had it; {due}
--! include core

Store.write_even_if_full()
local call, lease = Call.find(input.id), Lease.find(input.lease)
if call then Call.remove(call) end
return encode({held = call ~= nil, due = Store.finish(lease)})
