-- The leases that have lapsed and that nobody has reaped yet. Changes nothing.
-- in:  nothing
-- out: {leases}: for each, its id and the ms since it lapsed
local Script = ...

local MOST = 1000

function Script.run(tx)
  local lapsed = {}
  local found = tx:run('ZRANGEBYSCORE', 'leases', 0, tx.now, 'WITHSCORES', 'LIMIT', 0, MOST)
  for i = 1, #found, 2 do
    lapsed[#lapsed + 1] = {found[i], math.floor(tx.now - tonumber(found[i + 1]))}
  end
  return cjson.encode({leases = lapsed})
end
