-- Why a call waits is announced by a worker, as a Celery event. `call.told` is the last reason that
-- was announced.
local News = ...
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Lease = require('workers.lease')
local Routes = require('workers.routes')

local MOST_UNTOLD, LONGEST_HEAD = 128, 8192

-- The call may have a new reason to wait.
function News.note(tx, call)
  tx.news = tx.news or {}
  tx.news[#tx.news + 1] = call
end

-- A worker logs a wait for a limit, but has nothing to say of any other unless it sends events.
local function untold_reason(call, is_silent)
  local state = call.state
  local reason = call.line or (not is_silent and (state == 'ready' or state == 'snoozed') and state)
  return reason ~= call.told and not (call.hold or call.members or call.fate) and reason
end

local function describe(tx, call)
  local news = {
    id = call.id, task_id = call.task_id, name = call.name, state = call.state, route = call.route,
    first = not call.told,
  }
  if call.line then
    local rule = Limit.rule(tx, Limit.of(tx, Call.need_of(call, call.line)))
    news.limit, news.size, news.paused = call.line, rule.size, rule.paused
  end
  return news
end

-- The news for the reply to a worker's exchange. Events go to its broker, so it gets only its own.
-- `is_known` has the ids of the calls whose messages the worker has seen.
function News.take(tx, lease, is_known)
  for _, id in ipairs(lease.untold or Util.NONE) do
    local call = Call.find(tx, id)
    if call then News.note(tx, call) end
  end
  local noted, news = tx.news or Util.NONE, nil
  lease.untold, tx.news = nil, nil
  for _, call in ipairs(noted) do
    local reason = untold_reason(call, lease.no_events)
    local broker = reason and Routes.broker(call.route)
    if reason and (broker == '' or broker == lease.broker) then
      news = news or {}
      news[#news + 1] = describe(tx, call)
      if not (call.told or call.token or is_known[call.id] or lease.no_events) then
        news[#news].head = Call.message(tx, call.id):match('^[^\n]*'):sub(1, LONGEST_HEAD)
      end
      call.told = reason
      Call.touch(tx, call)
    elseif reason then
      News.note(tx, call)
    end
  end
  return news
end

-- Leaves the news that no reply has carried with a worker, for its next exchange.
function News.leave(tx)
  local workers = {}
  for _, call in ipairs(tx.news) do
    local reason = untold_reason(call)
    local broker = reason and reason ~= 'snoozed' and Routes.broker(call.route)
    if broker and workers[broker] == nil then
      workers[broker] = Routes.any_worker(tx, broker) or false
    end
    local worker = workers[broker]
    local has_room = worker and #(worker.untold or Util.NONE) < MOST_UNTOLD
    if has_room and untold_reason(call, worker.no_events) then
      worker.untold = worker.untold or {}
      table.insert(worker.untold, call.id)
      Lease.touch(tx, worker)
      -- A ready call is most likely about to start, and its news can wait.
      if call.line or not Routes.is_staffed(tx, call.route) then Lease.wake(tx, worker) end
    end
  end
  tx.news = nil
end
