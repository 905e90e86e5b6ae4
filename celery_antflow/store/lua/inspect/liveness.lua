-- Tells live processes from those whose lease has lapsed, and which nobody has reaped yet.
local Liveness = ...

local MOST_LOOKED_AT = 16

-- When the lease lapsed, if it has.
function Liveness.lapsed(tx, lease_id)
  tx.lease_ends = tx.lease_ends or {}
  local ends = tx.lease_ends[lease_id] or tonumber(tx:run('ZSCORE', 'leases', lease_id)) or tx.now
  tx.lease_ends[lease_id] = ends
  return ends < tx.now and math.floor(ends) or nil
end

local function has_live_worker(tx, route)
  local workers = tx:run('SRANDMEMBER', 'workers:' .. route, MOST_LOOKED_AT + 1)
  for _, lease_id in ipairs(workers) do
    if not Liveness.lapsed(tx, lease_id) then return true end
  end
  return #workers > MOST_LOOKED_AT
end

function Liveness.is_staffed(tx, route)
  tx.live_routes = tx.live_routes or {}
  if tx.live_routes[route] == nil then tx.live_routes[route] = has_live_worker(tx, route) end
  return tx.live_routes[route]
end
