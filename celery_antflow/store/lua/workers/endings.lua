-- Calls that will never run. Each waits here until a worker has reported its `fate` to Celery, so
-- that results and chords do not hang.
--
-- A member is the labels of the call's broker and route, and its id. A worker can so leap over all
-- the calls that are not its own, however many they are.
local Endings = ...
local Index = require('base.index')
local Call = require('core.call')
local Repair = require('core.repair')
local Lease = require('workers.lease')
local Routes = require('workers.routes')

local MOST_CLAIMS, MOST_LEAPS = 32, 128
local BROKER_WIDTH, ROUTE_WIDTH = 8, 16

local function member_of(tx, call)
  return tx:label(Routes.broker(call.route)) .. tx:label(call.route) .. call.id
end

-- The route whose workers send events and store results for the call. If its queue has no worker,
-- any worker of the same broker will do.
local function reporter(tx, call)
  return Routes.is_staffed(tx, call.route) and call.route or Routes.broker(call.route)
end

local function wake_reporter(tx, call)
  local lease = Routes.any_worker(tx, reporter(tx, call))
  if lease then Lease.wake(tx, lease) end
  return ROUTE_WIDTH
end

function Endings.add(tx, call)
  Index.add(tx, 'endings', member_of(tx, call))
  tx.meta.endings = true
  wake_reporter(tx, call)
end

function Endings.remove(tx, call) Index.remove(tx, 'endings', member_of(tx, call)) end

-- Calls `visit` with the first call. It returns how much of that member's beginning to leap over:
-- the width of a broker or a route, or 0 if it has removed the call. With nil the walk ends.
local function walk(tx, visit)
  local after
  for _ = 1, MOST_LEAPS do
    local member = Index.first(tx, 'endings', '', after)
    if not after then tx.meta.endings = member and true end
    if not member then return end
    local id = member:sub(ROUTE_WIDTH + 1)
    local call, width = Call.find(tx, id), 0
    if call and call.state == 'ending' then
      width = visit(tx, call)
    else
      Index.remove(tx, 'endings', member)
      if not call then Repair.salvage(tx, id) end
    end
    if not width then return end
    if width > 0 then after = member:sub(1, width) .. '\255' end
  end
end

-- Wakes a worker for each route that has endings.
function Endings.announce(tx) walk(tx, wake_reporter) end

-- Gives the lease the endings that it should report, through `hand_out` as in `Claims.take`.
-- Returns whether it may have left some of them behind.
function Endings.claim(tx, lease, hand_out)
  local count, has_more = 0, false
  walk(tx, function(_, call)
    local broker = Routes.broker(call.route)
    if broker ~= '' and lease.broker and broker ~= lease.broker then return BROKER_WIDTH end
    local route = reporter(tx, call)
    if route ~= '' and not Routes.subscription(tx, lease, route) then return ROUTE_WIDTH end
    call.token, count = tx:next_number(), count + 1
    Call.move(tx, call, 'reporting', lease)
    has_more = not hand_out(call) or count >= MOST_CLAIMS
    return not has_more and 0 or nil
  end)
  return has_more
end
