-- Which workers may take which calls.
--
-- A route is `group~broker|queue`, and the group `*` stands for any. A worker lists both routes of
-- each queue that it consumes. It also lists `~broker|`, which has no calls and finds the workers
-- of one broker. The route '' stands for every worker of the namespace.
--
-- A worker may consume a thousand queues, so they are not in its lease's record. It has a
-- *subscription* for each: the queue's routes, its position in the worker's list, and its offer.
local Routes = ...
local Records = require('base.records')
local Endings = require('workers.endings')
local Lease = require('workers.lease')
local Offers = require('workers.offers')
local Ready = require('workers.ready')
local Skips = require('workers.skips')

local MOST_LOOKED_AT = 16

-- The id of a route's queue is that queue's route for any group. A broadcast is its own queue.
function Routes.queue(tx, route)
  tx.queues[route] = tx.queues[route] or route:gsub('^[^@~|][^~|]*([~|])', '*%1', 1)
  return tx.queues[route]
end

-- The default group's calls share their lanes with those for any group, and so keep their order.
function Routes.lane(tx, route)
  return route:find('^default[~|]') and Routes.queue(tx, route) or route
end

-- The `~broker|` of a route, or '' if it names no broker.
function Routes.broker(route) return route:match('^[^|~]*(~[^|]*|)') or '' end

function Routes.kind_for(lease) return 'lease:' .. lease.id .. ':queues' end

-- The worker's subscription, if it takes the calls of this route.
function Routes.subscription(tx, lease, route)
  local subscription = Records.find(tx, Routes.kind_for(lease), Routes.queue(tx, route))
  if not subscription then return nil end
  for _, own in ipairs(subscription.routes) do
    if own == route then return subscription end
  end
end

function Routes.is_staffed(tx, route)
  tx.staffed = tx.staffed or {}
  if tx.staffed[route] == nil then
    tx.staffed[route] = tx:run('EXISTS', 'workers:' .. route) == 1
  end
  return tx.staffed[route]
end

function Routes.any_worker(tx, route)
  for _ = 1, MOST_LOOKED_AT do
    local id = tx:run('SRANDMEMBER', 'workers:' .. route)
    local lease = id and Lease.find(tx, id)
    if lease or not id then return lease or nil end
    tx:run('SREM', 'workers:' .. route, id)
  end
end

local function unsubscribe(tx, lease)
  local kind = Routes.kind_for(lease)
  local queues = tx:run('HKEYS', kind)
  Records.prefetch(tx, kind, queues)
  Records.prefetch(tx, 'queues', queues)
  for _, queue in ipairs(queues) do
    for _, route in ipairs((Records.find(tx, kind, queue) or {routes = {}}).routes) do
      tx:run('SREM', 'workers:' .. route, lease.id)
      Offers.leave(tx, lease, route)
      Ready.on_worker_gone(tx, route)
    end
    Records.delete(tx, kind, queue)
  end
  tx:run('SREM', 'workers:', lease.id)
  Offers.forget_all(tx, lease)
  Skips.forget_all(tx, lease)
  lease.queues, tx.staffed = nil, nil
end

-- Makes these the routes of the lease. With none, it is no longer a worker.
function Routes.set(tx, lease, routes)
  local was_worker, subscriptions, by_queue, count = lease.queues, {}, {}, 0
  if was_worker then unsubscribe(tx, lease) end
  for _, route in ipairs(routes) do
    local queue = Routes.queue(tx, route)
    if not by_queue[queue] then
      by_queue[queue] = {id = queue, position = #subscriptions + 1, routes = {}}
      subscriptions[#subscriptions + 1] = Records.put(tx, Routes.kind_for(lease), by_queue[queue])
      if route ~= lease.broker then count = count + 1 end
    end
    table.insert(by_queue[queue].routes, route)
    tx:run('SADD', 'workers:' .. route, lease.id)
  end
  if routes[1] then
    lease.queues, tx.staffed = count, nil
    tx:run('SADD', 'workers:', lease.id)
    Offers.join(tx, lease, subscriptions)
  end
  Lease.touch(tx, lease)
  if was_worker then Endings.announce(tx) end
end

-- The other brokers whose workers share this namespace, as far as a few of those workers show.
function Routes.other_brokers(tx, lease)
  local brokers = {}
  local ids = tx:run('SDIFF', 'workers:', tx.prefix .. 'workers:' .. lease.broker)
  for i = 1, math.min(#ids, MOST_LOOKED_AT) do
    local other = Lease.find(tx, ids[i])
    if other and other.broker then brokers[#brokers + 1] = other.broker end
  end
  return brokers[1] and brokers
end
