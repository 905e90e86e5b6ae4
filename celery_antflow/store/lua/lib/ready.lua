-- Calls that have their permits and lack a worker, by route (worker group and queue).
--
-- Calls with the same per-worker needs form a lane, and only its head is in the route's list.
-- A worker therefore skips at most one call for each of its own full semaphores.

local PASSES_BEFORE_SEAT, MOST_CLAIMS, MOST_SKIPS, EVERYONE = 2, 64, 128, 10000

-- By route: how many listeners to wake, and how far into the list this script's claim has looked.
local unannounced, skipped = {}, {}

local function ready_key(route) return PREFIX .. 'ready:' .. route end

function Ready.lane_key(call)
  local parts = {call.route}
  for i, need in ipairs(call.per_worker) do parts[i + 1] = need.id end
  return PREFIX .. 'lane:' .. encode(parts)
end

function Ready.announce(route, listeners)
  unannounced[route] = math.max(0, (unannounced[route] or 0) + listeners)
end

local function list(call)
  command('ZADD', ready_key(call.route), call.priority, Line.member(call))
  Ready.announce(call.route, 1)
  skipped[call.route] = nil
end

local function change_lane(call, ...)
  local lane = Ready.lane_key(call)
  local before = command('ZRANGE', lane, 0, 0)[1]
  if select('#', ...) == 2 then command('ZADD', lane, ...) else command('ZREM', lane, ...) end
  local after = command('ZRANGE', lane, 0, 0)[1]
  if after == before then return end
  if before then command('ZREM', ready_key(call.route), before) end
  if after then list(Line.call_of(after)) end
  -- The store cannot tell which worker has room for a per-worker need, so all are told.
  Ready.announce(call.route, EVERYONE)
  skipped[call.route] = nil
end

function Ready.add(call)
  call.state = 'ready'
  if call.per_worker then change_lane(call, call.priority, Line.member(call)) else list(call) end
  if not Lease.is_staffed(call.route) then Stall.mark(call) end
end

function Ready.remove(call)
  if call.per_worker then
    change_lane(call, Line.member(call))
  else
    command('ZREM', ready_key(call.route), Line.member(call))
  end
  Stall.unmark(call)
  call.state = 'waiting'
end

-- The call's per-worker needs on this worker, or nil if one has no room. `full` remembers those,
-- so that light calls do not overtake a heavy one for ever.
local function bind(call, lease, full)
  local bound = {}
  for i, need in ipairs(call.per_worker or {}) do
    bound[i] = {
      id = need.id .. '@' .. lease.node, family = need.family or need.id,
      size = need.size, cost = need.cost, bound = true,
    }
    local limit = Limit.of(bound[i])
    Limit.declare(limit, bound[i])
    local is_full = full[limit.id] or limit.urgent or Limit.delay(limit, limit.active, need.cost) > 0
    if is_full and not Limit.never_fits(limit, need.cost) then
      full[limit.id] = true
      if limit.wanted_by ~= lease.id then Limit.touch(limit) end
      limit.wanted_by = lease.id
      return nil
    end
  end
  return bound
end

-- A block may free a worker's own semaphore, and the worker would not know.
function Ready.recall(limit)
  local lease = Lease.find(limit.wanted_by)
  limit.wanted_by = nil
  if lease then Lease.wake(lease) end
end

function Ready.unbind(call)
  for i = #call.needs, 1, -1 do
    if call.needs[i].bound then
      Permits.release(call, call.needs[i])
      call.needs[i] = nil
    end
  end
end

-- The first call on the lease's routes that this worker has room for.
local function next_for(lease, full)
  local best, best_needs
  for _, route in ipairs(lease.routes) do
    while skipped[route] ~= NEVER do
      local offset = skipped[route] or 0
      local call = Line.call_of(command('ZRANGE', ready_key(route), offset, offset)[1])
      local bound = call and bind(call, lease, full)
      if bound then
        if not best or Line.comes_before(call, best) then best, best_needs = call, bound end
        break
      end
      skipped[route] = call and offset < MOST_SKIPS and offset + 1 or NEVER
    end
  end
  return best, best_needs
end

-- The call was granted a permit that it cannot use: a block took it, or the limit shrank.
-- True if it now has a seat.
local function pass_over(call, lease, need, position)
  local limit = Limit.of(need)
  if Limit.never_fits(limit, need.cost) then
    Call.drop(call, 'too_costly', limit)
    return false
  end
  local lost_to_block = limit.borrowed or limit.urgent or limit.per
  if lost_to_block and Limit.rule(limit).capacity > 0 then add(call, 'passed', 1) end
  if (call.passed or 0) >= PASSES_BEFORE_SEAT then
    Urgent.seat(call, lease)
    return true
  end
  Ready.unbind(call)
  Permits.give_back(call, position)
  Line.advance(call)
  return false
end

-- Starts up to `slots` calls on the lease. Returns them, and whether any more may be had.
function Ready.claim(lease, slots)
  local claimed, full = {}, {}
  while slots > 0 and #claimed < MOST_CLAIMS do
    local call, bound = next_for(lease, full)
    if not call then return claimed, false end
    Ready.remove(call)
    Ready.announce(call.route, -1)
    for _, need in ipairs(bound) do call.needs[#call.needs + 1] = need end
    local obstacle, position = Permits.obstacle(call)
    if not obstacle then
      Call.start(call, lease)
      claimed[#claimed + 1] = call
      slots = slots - 1
    elseif pass_over(call, lease, obstacle, position) then
      slots = slots - 1
    elseif not Store.spend() then
      return claimed, true
    end
    Line.settle_all()
  end
  return claimed, Ready.has_any(lease)
end

function Ready.has_any(lease)
  local keys = {}
  for i, route in ipairs(lease.routes or {}) do keys[i] = ready_key(route) end
  return #keys > 0 and command('EXISTS', unpack(keys)) > 0
end

-- For a worker that knows of ready calls and cannot take them: others must hear of them.
function Ready.pass_on(lease)
  for _, route in ipairs(lease.routes or {}) do
    unannounced[route] = math.max(unannounced[route] or 0, 1)
  end
end

function Ready.wake_listeners()
  for route, count in pairs(unannounced) do
    if count > 0 and command('EXISTS', ready_key(route)) == 1 then
      while count > 0 do
        local id = command('ZPOPMIN', PREFIX .. 'listeners:' .. route)[1]
        if not id then break end
        local lease = Lease.find(id)
        if lease and lease.listening then
          Lease.listen(lease, false)
          Lease.wake(lease)
          count = count - 1
        end
      end
    end
  end
  unannounced = {}
end
