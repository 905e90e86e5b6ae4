-- Gives back a hold's permits, or takes it out of its line.
-- in:  lease, id
-- out: {held}: whether the store still had it; {due}
local Script = ...
local Commit = require('core.commit')
local Holds = require('workers.holds')
local Lease = require('workers.lease')

function Script.run(tx, input)
  tx:write_even_if_full()
  local was_held = Holds.release(tx, input.id)
  return cjson.encode({held = was_held, due = Commit.run(tx, Lease.find(tx, input.lease))})
end
