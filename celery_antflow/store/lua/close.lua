-- Ends a lease. Whatever it still holds is treated as after a crash.
-- in:  lease
-- out: {}
--! include core

Store.write_even_if_full()
local lease = Lease.find(input.lease)
if lease then Lease.close(lease) end
Store.finish()
return '{}'
