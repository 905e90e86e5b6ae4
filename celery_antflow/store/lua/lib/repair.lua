-- Clears away a call whose record is missing or unusable, so that it harms only itself.
--
-- If its message is still there, the call ends with the fate 'damaged'. Nothing says which permits
-- it had, so its id goes into the set `damaged`, and a scan of the limits in use takes them back.
-- `meta.repair` is that scan's cursor, and each beat of any lease moves it on.

local DAMAGED = PREFIX .. 'damaged'

-- Works out a limit's counters again, from the records of the holders that it has left.
local function recount(limit)
  limit.holders, limit.used, limit.active = nil, nil, nil
  for _, id in ipairs(command('SMEMBERS', PREFIX .. 'holders:' .. limit.id)) do
    local holder = Call.find(id)
    -- An item that has split holds its place in a stage without being a call.
    local need = holder and Permits.need_of(holder, limit.id) or {cost = 1, held = 'active'}
    add(limit, 'holders', 1)
    add(limit, 'used', need.cost)
    if need.held == 'active' then add(limit, 'active', need.cost) end
  end
  if not limit.holders then Permits.reset(limit) end
  if not limit.active then
    command('DEL', PREFIX .. 'slots:' .. limit.id)
    limit.next_slot, limit.spare_slots = nil, nil
  end
  Line.unsettle(limit)
end

local function take_back_permits(limit)
  local holders = PREFIX .. 'holders:' .. limit.id
  local ids = command('SINTER', holders, DAMAGED)
  for _, id in ipairs(ids) do command('SREM', holders, id) end
  if ids[1] then recount(limit) end
end

function Repair.resume()
  local page = command('ZSCAN', PREFIX .. 'limits', meta.repair, 'COUNT', 64)
  for i = 1, #page[2], 2 do
    local is_readable, limit = pcall(Limit.find, page[2][i])
    if is_readable and limit then take_back_permits(limit) end
  end
  meta.repair = tostring(page[1]) ~= '0' and tostring(page[1]) or nil
  if not meta.repair then command('DEL', DAMAGED) end
end

-- Forgets the call, and has its permits taken back.
function Repair.discard(id)
  Call.erase(id)
  command('SADD', DAMAGED, id)
  meta.repair = '0'
  local lease_id = Lease.any_id()
  if lease_id then Lease.tell(lease_id, {tick = true}) end
end

-- Puts in the call's place one that needs nothing and only waits to be reported. `problem` is the
-- error that its record caused, if it had one.
function Repair.salvage(id, route, problem)
  local old, message = Call.find(id) or {}, Call.message(id)
  Lease.disown(old)
  if old.item then pcall(Item.on_end, old, 'damaged') end
  Repair.discard(id)
  if message == '' or old.fate == 'damaged' then return end
  local call = {
    id = id, name = old.name or '?', task_id = old.task_id or '?', route = old.route or route or '*|',
    tags = old.tags, copy_window = old.copy_window, needs = {}, fate = 'damaged', problem = problem,
  }
  Call.create(call, message)
  Endings.add(call)
end
