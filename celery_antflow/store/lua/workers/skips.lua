-- The ready calls that one worker cannot take, because a limit of its own is full.
--
-- Other workers may take them, so they stay in their route's list. The worker remembers them, and
-- finds the first call that it has not skipped by halving. So no number of them hides a call, or
-- slows the worker down. Its sorted set `skips` has two kinds of member:
--   's', the route's label and the call's member in that route's list
--   'w', the label of the limit that the call wants, and the call's id
local Skips = ...
local Index = require('base.index')
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Timer = require('core.timer')
local Lease = require('workers.lease')
local Offers = require('workers.offers')
local Ready = require('workers.ready')

local WANTED_WIDTH = 9

local function key_of(lease_id) return 'lease:' .. lease_id .. ':skips' end

-- The first member of the route's list that the worker has not skipped.
function Skips.first_open(tx, lease, route)
  local list, key = 'ready:' .. route, key_of(lease.id)
  if not lease.has_skips then return Index.head(tx, list) end
  local prefix = 's' .. tx:label(route)
  local count = tx:run('ZLEXCOUNT', key, '[' .. prefix, '(' .. prefix .. '\255')
  if count == 0 then
    if tx:run('EXISTS', key) == 0 then lease.has_skips = nil end
    return Index.head(tx, list)
  end
  local offset = tx:run('ZLEXCOUNT', key, '-', '(' .. prefix)
  -- Both sets are in one order, so they are alike up to the first call that was not skipped.
  local low, high, place = 0, count, count - 1
  while low < high do
    local listed = Index.run(tx, 'ZRANGE', list, place, place)[1]
    local skipped = tx:run('ZRANGE', key, offset + place, offset + place)[1]
    if listed and prefix .. listed == skipped then low = place + 1 else high = place end
    place = math.floor((low + high) / 2)
  end
  return Index.run(tx, 'ZRANGE', list, low, low)[1]
end

function Skips.add(tx, lease, call, limit_id)
  local key, wanted = key_of(lease.id), 'w' .. tx:label(limit_id)
  if tx:run('ZADD', key, 0, 's' .. tx:label(call.route) .. Ready.member(call)) == 0 then
    -- The set has a member that the list has lost, so the halving has gone wrong. It starts again.
    return tx:run('UNLINK', key)
  end
  tx:run('ZADD', key, 0, wanted .. call.id)
  call.skipped_by = call.skipped_by or {}
  call.skipped_by[lease.id], lease.has_skips = limit_id, true
  Call.touch(tx, call)
end

local function remove(tx, lease_id, call, member)
  local wanted = 'w' .. tx:label(call.skipped_by[lease_id]) .. call.id
  tx:run('ZREM', key_of(lease_id), 's' .. tx:label(call.route) .. member, wanted)
  call.skipped_by[lease_id] = nil
  if not next(call.skipped_by) then call.skipped_by = nil end
  Call.touch(tx, call)
end

-- The call's `member` has left its route's list.
function Skips.forget(tx, call, member)
  for lease_id, limit_id in pairs(call and call.skipped_by or Util.NONE) do
    remove(tx, lease_id, call, member)
    -- Lighter calls may have been kept behind this one.
    local limit = Limit.find(tx, limit_id)
    if limit then Limit.unsettle(tx, limit) end
  end
end

-- Has the worker look again at the calls that want this limit, or with none, at all of them.
function Skips.reopen(tx, lease_id, limit_id, after)
  local lease, key = Lease.find(tx, lease_id), key_of(lease_id)
  local prefix = 'w' .. (limit_id and tx:label(limit_id) or '')
  while lease and lease.has_skips do
    local wanted = Index.first(tx, key, prefix, after)
    if not wanted then return end
    if not tx:spend() then return Timer.resume(tx, 'reopen', lease_id, limit_id or false, after) end
    after = wanted
    local call = Call.find(tx, wanted:sub(WANTED_WIDTH + 1))
    tx:run('ZREM', key, wanted)
    if call and call.skipped_by and call.skipped_by[lease_id] then
      remove(tx, lease_id, call, Ready.member(call))
      Offers.tell(tx, lease, call.route)
    end
  end
end

-- A limit that a worker has found full has changed.
function Skips.recall(tx, limit)
  local lease_ids = limit.wanted_by
  limit.wanted_by, limit.first_wanted = nil, nil
  for lease_id in pairs(lease_ids) do Skips.reopen(tx, lease_id, limit.id) end
end

function Skips.forget_all(tx, lease)
  tx:run('UNLINK', key_of(lease.id))
  lease.has_skips, lease.paced = nil, nil
end
