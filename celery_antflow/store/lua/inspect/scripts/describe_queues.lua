-- The ready calls of a page of queues, for the queue metrics. Changes nothing.
-- in:  cursor
-- out: {routes, cursor}: for each route with ready calls, {route, calls, waited (ms), staffed}
local Script = ...
local Index = require('base.index')
local Records = require('base.records')
local Call = require('core.call')
local Line = require('core.line')
local Liveness = require('inspect.liveness')
local Fair = require('policies.fair')

local MOST_LOOKED_AT = 32

-- Among the calls of one priority the first has waited longest, unless they take turns, or it has
-- come back to the front from a worker.
local function oldest_of_priority(tx, key, priority)
  local since = tx.now
  for _, member in ipairs(Index.range(tx, key, priority, MOST_LOOKED_AT)) do
    local call = Call.find(tx, Line.id_in(member))
    since = math.min(since, call and call.joined or since)
    if member:sub(5, 5) ~= '0' then break end
  end
  return since
end

local function longest_wait(tx, queue, route)
  local key, since = 'ready:' .. route, Fair.oldest_arrival(tx, queue) or tx.now
  local member = Index.first(tx, key, '')
  while member do
    local priority = member:sub(1, 4)
    since = math.min(since, oldest_of_priority(tx, key, priority))
    member = Index.first(tx, key, '', priority .. '\255')
  end
  return math.floor(tx.now - since)
end

function Script.run(tx, input)
  local page, routes = tx:run('HSCAN', 'queues', input.cursor, 'COUNT', 64), {}
  for i = 1, #page[2], 2 do
    local queue = Records.find(tx, 'queues', page[2][i])
    for route, count in pairs(queue and queue.ready or {}) do
      routes[#routes + 1] = {
        route = route, calls = count, waited = longest_wait(tx, queue, route),
        staffed = Liveness.is_staffed(tx, route),
      }
    end
  end
  return cjson.encode({routes = routes, cursor = tostring(page[1])})
end
