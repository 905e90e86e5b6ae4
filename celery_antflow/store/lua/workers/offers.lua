-- How a worker learns which of its queues have ready calls, without looking at them all.
--
-- Its index `offers` has the queues that may have some, in the order in which it will serve them.
-- A queue that it finds empty leaves that index, and the worker becomes a listener of its routes.
-- New calls are offered to one listener after another, until enough idle ones have been woken.
--
-- A worker with no offer is `listening`: it believes that nothing is ready for it. Any other worker
-- asks again by itself when it has a free slot.
local Offers = ...
local Index = require('base.index')
local Records = require('base.records')
local Util = require('base.util')
local Line = require('core.line')
local Lease = require('workers.lease')
local Ready = require('workers.ready')
local Routes = require('workers.routes')

local NONE, digits = Util.NONE, Util.digits
-- An offer's priority until the worker has looked at the queue. It is ahead of any real one.
local UNKNOWN = -999
local QUEUES_CHECKED = 4

local function key_of(lease) return 'lease:' .. lease.id .. ':offers' end

-- Whether the worker's broker would look at priorities before it chooses between queues.
function Offers.compares_priorities(lease)
  return lease.queues > 1 and lease.order and lease.order.by_priority
end

local function set(tx, lease, subscription, offer)
  if subscription.offer then Index.remove(tx, key_of(lease), subscription.offer) end
  subscription.offer = offer
  if offer then Index.add(tx, key_of(lease), offer) end
  Records.touch(tx, Routes.kind_for(lease), subscription.id)
end

-- Puts the queue at the back of the worker's round, or where the worker has listed it. If it
-- `keeps_turn`, only its priority changes.
function Offers.place(tx, lease, subscription, priority, keeps_turn)
  local turn = keeps_turn and subscription.offer and subscription.offer:sub(5, 20)
  if not turn then
    local is_fixed = lease.queues == 1 or (lease.order and lease.order.as_listed)
    turn = is_fixed and digits(subscription.position) or tx:next_number()
  end
  priority = Offers.compares_priorities(lease) and (priority or UNKNOWN) or 0
  set(tx, lease, subscription, Line.order(priority, turn) .. subscription.id)
end

local function offer(tx, lease, subscription)
  if not subscription.offer then Offers.place(tx, lease, subscription) end
end

local function listen(tx, lease, subscription)
  for _, route in ipairs(subscription.routes) do
    tx:run('ZADD', 'listeners:' .. route, tx.now, lease.id)
  end
  subscription.was_told = nil
end

function Offers.withdraw(tx, lease, subscription)
  if subscription.was_told then listen(tx, lease, subscription) end
  set(tx, lease, subscription, nil)
end

-- Asks for this many more listeners of the route to be woken, or fewer if it is negative.
function Offers.announce(tx, route, count)
  if not tx.wanted then tx.wanted, tx.announced = {}, {} end
  tx.wanted[route] = math.max(0, (tx.wanted[route] or 0) + count)
  local announced = tx.announced
  if count > 0 and announced[#announced] ~= route then announced[#announced + 1] = route end
end

-- For a worker that knows of ready calls and may not take them: another one must hear of them.
function Offers.pass_on(tx, route)
  if not (tx.wanted and (tx.wanted[route] or 0) > 0) then Offers.announce(tx, route, 1) end
end

-- The route has a call that is more urgent than its offers say.
function Offers.announce_urgent(tx, route, priority)
  for _, id in ipairs(tx:run('SMEMBERS', 'comparers:' .. route)) do
    local lease = Lease.find(tx, id)
    local subscription = lease and Routes.subscription(tx, lease, route)
    if subscription and subscription.offer then
      Offers.place(tx, lease, subscription, priority, true)
    end
  end
end

-- Tells one worker of the route's calls. Returns whether that has woken it.
function Offers.tell(tx, lease, route)
  local subscription = Routes.subscription(tx, lease, route)
  if not subscription then return false end
  if Offers.compares_priorities(lease) then Offers.place(tx, lease, subscription, nil, true)
  else offer(tx, lease, subscription) end
  if not lease.listening then return false end
  lease.listening, lease.woken_for = nil, route
  Lease.wake(tx, lease)
  return true
end

function Offers.wake_listeners(tx)
  for route, count in pairs(tx.wanted) do
    while count > 0 and Ready.count(tx, route) > 0 do
      local id = tx:run('ZPOPMIN', 'listeners:' .. route)[1]
      if not id then break end
      local lease = Lease.find(tx, id)
      local subscription = lease and Routes.subscription(tx, lease, route)
      if subscription then
        subscription.was_told = true
        Records.touch(tx, Routes.kind_for(lease), subscription.id)
        if Offers.tell(tx, lease, route) then count = count - 1 end
      end
    end
  end
  tx.wanted = nil
end

-- The subscription that the worker should serve next, counting what this script has made ready.
function Offers.first(tx, lease)
  if tx.announced and tx.announced[1] then
    for _, route in ipairs(tx.announced) do Offers.tell(tx, lease, route) end
    tx.announced = {}
  end
  while true do
    local member = Index.head(tx, key_of(lease))
    local subscription = member and Records.find(tx, Routes.kind_for(lease), Line.id_in(member))
    if not member or (subscription and subscription.offer == member) then return subscription end
    Index.remove(tx, key_of(lease), member)
  end
end

-- For the start of a worker's exchange, in whose reply it hears of its offers.
function Offers.begin(tx, lease)
  if lease.listening then Index.assume_empty(tx, key_of(lease)) end
  lease.listening = nil
end

function Offers.join(tx, lease, subscriptions)
  local queues = {}
  for i, subscription in ipairs(subscriptions) do queues[i] = subscription.id end
  Records.prefetch(tx, 'queues', queues)
  for _, subscription in ipairs(subscriptions) do
    listen(tx, lease, subscription)
    if Records.find(tx, 'queues', subscription.id) then offer(tx, lease, subscription) end
    for _, route in ipairs(Offers.compares_priorities(lease) and subscription.routes or NONE) do
      tx:run('SADD', 'comparers:' .. route, lease.id)
    end
  end
end

function Offers.leave(tx, lease, route)
  tx:run('ZREM', 'listeners:' .. route, lease.id)
  tx:run('SREM', 'comparers:' .. route, lease.id)
  if Ready.count(tx, route) > 0 then Offers.pass_on(tx, route) end
end

function Offers.forget_all(tx, lease)
  Index.delete(tx, key_of(lease))
  lease.listening, lease.woken_for = nil, nil
end

-- A wake-up may have gone to a worker that was frozen, and an index may have been lost. So with
-- each renewal a worker looks at a few queues itself: some that have calls, and some of its own.
function Offers.check(tx, lease)
  local is_checked = {}
  for _, hash in ipairs({'queues', Routes.kind_for(lease)}) do
    for _, queue in ipairs(tx:run('HRANDFIELD', hash, QUEUES_CHECKED)) do
      local subscription = not is_checked[queue] and Records.find(tx, Routes.kind_for(lease), queue)
      is_checked[queue] = true
      local routes = subscription and queue ~= lease.broker and subscription.routes
      for _, route in ipairs(routes or NONE) do
        if Ready.recount(tx, route) > 0 then
          if subscription.offer then set(tx, lease, subscription, subscription.offer) end
          subscription.was_told = true
          Offers.tell(tx, lease, route)
          Offers.pass_on(tx, route)
        end
      end
    end
  end
end
