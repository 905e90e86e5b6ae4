-- Ready calls whose queue has no worker. They give their permits to waiters that could run, but
-- stay in the ready list, so their turn is kept for when a worker comes.

local function set_stalled(call, need, is_stalled)
  local limit = Limit.of(need)
  command(is_stalled and 'SADD' or 'SREM', PREFIX .. 'stalled:' .. need.id, call.id)
  add(limit, 'stalled', is_stalled and 1 or -1)
  need.stalled = is_stalled or nil
  Line.unsettle(limit)
  Call.touch(call)
end

function Stall.mark(call)
  for _, need in ipairs(call.needs) do
    if need.held == 'granted' and not need.stalled then set_stalled(call, need, true) end
  end
end

function Stall.unmark(call)
  for _, need in ipairs(call.needs) do
    if need.stalled then set_stalled(call, need, false) end
  end
end

function Stall.can_give_way(limit)
  for route in pairs(limit.stalled and limit.routes or {}) do
    if route == '' or Lease.is_staffed(route) then return true end
  end
  return false
end

function Stall.give_way(limit)
  local call = Call.find(command('SRANDMEMBER', PREFIX .. 'stalled:' .. limit.id))
  Stall.unmark(call)
  if not Lease.is_staffed(call.route) then Permits.give_back(call, 1) end
end

-- Marks the calls of a ready list or a lane whose last worker has gone, from `offset` on.
function Stall.sweep(key, offset)
  while true do
    local call = Line.call_of(command('ZRANGE', key, offset, offset)[1])
    if not call or Lease.is_staffed(call.route) then return end
    if not Store.spend() then return Timer.resume('stall', offset .. ':' .. key) end
    Stall.mark(call)
    if call.per_worker and key ~= Ready.lane_key(call) then Stall.sweep(Ready.lane_key(call), 1) end
    offset = offset + 1
  end
end
