-- Calls that lack only a worker: one list for each route. A member is a call's order and its id.
--
-- Calls with the same per-worker needs form a lane, and only the lane's first call is in the list.
-- A worker whose own semaphore is full therefore skips one call for all of them.
--
-- A queue has a record while it has ready calls. It counts them by route, and keeps the clocks of
-- their fair turns.
local Ready = ...
local Index = require('base.index')
local Records = require('base.records')
local Util = require('base.util')
local Call = require('core.call')
local Leaving = require('core.leaving')
local Line = require('core.line')
local Repair = require('core.repair')
local Timer = require('core.timer')
local Fair = require('policies.fair')
local News = require('workers.news')
local Offers = require('workers.offers')
local Routes = require('workers.routes')
local Skips = require('workers.skips')

local LANE_WIDTH = 8

function Ready.member(call) return Line.order(call.priority, call.turn) .. call.id end

function Ready.lane_of(tx, call)
  if not call.per_worker then return nil end
  local name = tostring(call.oversize)
  for _, need in ipairs(call.per_worker) do name = name .. '\n' .. need.id end
  return tx:label(name)
end

function Ready.first_in_lane(tx, route, prefix)
  local member = Index.first(tx, 'lanes:' .. route, prefix)
  return member and member:sub(LANE_WIDTH + 1)
end

function Ready.queue(tx, route)
  local id = Routes.queue(tx, route)
  return Records.find(tx, 'queues', id) or Records.put(tx, 'queues', {id = id, ready = {}})
end

-- By route: how many ready calls a queue has.
function Ready.counts(tx, queue_id)
  local queue = Records.find(tx, 'queues', queue_id)
  return queue and queue.ready or Util.NONE
end

function Ready.count(tx, route) return Ready.counts(tx, Routes.queue(tx, route))[route] or 0 end

local function change_lane(tx, route, lane, member, verb)
  local before = Ready.first_in_lane(tx, route, lane)
  verb(tx, 'lanes:' .. route, lane .. member)
  local after = Ready.first_in_lane(tx, route, lane)
  if after == before then return end
  if before then
    Index.remove(tx, 'ready:' .. route, before)
    Skips.forget(tx, Call.find(tx, Line.id_in(before)), before)
  end
  if after then
    Index.add(tx, 'ready:' .. route, after)
    -- The store cannot tell which worker has room for a per-worker need, so all are told.
    Offers.announce(tx, route, Util.NEVER)
  end
end

-- Adds the call to its list or its lane (`verb` is `Index.add`), or takes it out.
function Ready.change(tx, call, verb)
  local lane = Ready.lane_of(tx, call)
  if lane then return change_lane(tx, call.route, lane, Ready.member(call), verb) end
  verb(tx, 'ready:' .. call.route, Ready.member(call))
end

function Ready.add(tx, call)
  local route = call.route
  local queue, key = Ready.queue(tx, route), 'ready:' .. route
  if not call.turn and (call.fair or queue.clocks) then Fair.take_turn_in_queue(tx, call, queue) end
  call.turn, call.joined = call.turn or tx:next_number(), tx.overdue_since or call.joined
  if not queue.ready[route] then
    Index.assume_empty(tx, key)
  elseif call.priority < queue.last_priority then
    local head = Index.head(tx, key)
    if head and Line.order(call.priority, '') < head:sub(1, 4) then
      Offers.announce_urgent(tx, route, call.priority)
    end
  end
  queue.last_priority = math.max(queue.last_priority or call.priority, call.priority)
  Ready.change(tx, call, Index.add)
  Util.add(queue.ready, route, 1)
  Records.touch(tx, 'queues', queue.id)
  Offers.announce(tx, route, 1)
  News.note(tx, call)
  if call.abandon then
    queue.abandon = call.abandon
    Ready.on_worker_gone(tx, route)
  end
end

function Ready.remove(tx, call, is_claimed)
  local queue = Ready.queue(tx, call.route)
  Ready.change(tx, call, Index.remove)
  Util.add(queue.ready, call.route, -1)
  Records.touch(tx, 'queues', queue.id)
  if call.arrived then
    Fair.end_turn_in_queue(tx, call, queue, is_claimed)
    -- A fair turn means nothing once the clock has moved on.
    if not is_claimed then call.turn = nil end
  end
  if is_claimed then Offers.announce(tx, call.route, -1) end
end

-- Corrects the count of a route whose list, or whose queue's record, may have been lost.
function Ready.recount(tx, route)
  local listed, queue = Index.run(tx, 'ZCARD', 'ready:' .. route), Ready.queue(tx, route)
  if (listed > 0) ~= (queue.ready[route] ~= nil) then
    tx:report('list of the ready calls of ' .. route)
    queue.ready[route], queue.last_priority = listed > 0 and listed or nil, 255
    Records.touch(tx, 'queues', queue.id)
    if tx.indexes['ready:' .. route] then tx.indexes['ready:' .. route].front = nil end
  end
  return listed
end

-- The call of a member of the list, or false if that has lost its record and was cleared away.
function Ready.call_of(tx, route, member)
  local id = Line.id_in(member)
  local call = Call.find(tx, id)
  if call and call.state == 'ready' then return call end
  local key, lane = 'lanes:' .. route, nil
  local first = Index.first(tx, key, '')
  while first and not lane do
    if first:sub(LANE_WIDTH + 1) == member then lane = first:sub(1, LANE_WIDTH) end
    first = Index.first(tx, key, '', first:sub(1, LANE_WIDTH) .. '\255')
  end
  if lane then change_lane(tx, route, lane, member, Index.remove)
  else Index.remove(tx, 'ready:' .. route, member) end
  Util.add(Ready.queue(tx, route).ready, route, -1)
  Records.touch(tx, 'queues', Routes.queue(tx, route))
  if not call then Repair.salvage(tx, id, route) end
  return false
end

-- The route may have lost its last worker.
function Ready.on_worker_gone(tx, route)
  local queue = Records.find(tx, 'queues', Routes.queue(tx, route))
  if queue and queue.abandon and tx:run('EXISTS', 'workers:' .. route) == 0 then
    Timer.at(tx, tx.now + queue.abandon, 'abandon', route)
  end
end

-- A broadcast is for one worker, which may never come back. Its id is that of the other workers'
-- copies too, so it has no fate of its own to report.
function Ready.abandon(tx, route)
  while not Routes.is_staffed(tx, route) do
    local member = Index.head(tx, 'ready:' .. route)
    if not member then return end
    if not tx:spend() then return Timer.resume(tx, 'abandon', route) end
    local call = Ready.call_of(tx, route, member)
    if call then Call.attempt(tx, call, Leaving.remove) end
  end
end

local function save(tx, queue)
  if next(queue.ready) then return end
  if queue.turns then Index.delete(tx, 'turns:' .. queue.id) end
  Records.delete(tx, 'queues', queue.id)
end

function Ready.save_all(tx) Records.each_changed(tx, 'queues', save) end
