-- Ends a lease. Whatever it still holds is treated as after a crash, though none is counted.
-- in:  lease
-- out: {}
local Script = ...
local Commit = require('core.commit')
local Lease = require('workers.lease')

function Script.run(tx, input)
  tx:write_even_if_full()
  local lease = Lease.find(tx, input.lease)
  if lease then Lease.close(tx, lease) end
  -- This may be the namespace's last script for a long time.
  tx.wants_upkeep = true
  Commit.run(tx)
  return '{}'
end
