-- What monitoring reads of the limits: their listings, each family's totals, and counters.
--
-- A hand-over only marks its limit in the hash `changed`. The ledger catches up with those marks in
-- a later script's upkeep, and before anyone reads it. A limit's *share* says what it has added:
--   label     what it is counted under: its family, or its own id if it has none
--   family    its family, if that got no label of its own
--   listed    while it is in use, its score in `limits` and in its family's list
--   length    while it has a line, its entry in `line-lengths`
--   empty_at  for an idle rate, its score in `buckets` and in its family's list of those
--   amounts   what it adds to its family's totals. A limit with no family adds none, since readers
--             look at its own record.
local Ledger = ...
local Records = require('base.records')
local Util = require('base.util')
local Limit = require('core.limit')
local Line = require('core.line')
local Rate = require('core.rate')
local Fair = require('policies.fair')

local NONE, add = Util.NONE, Util.add
-- Each label is a series of every metric, so only this many names get a label of their own.
local MOST_OF_A_KIND, MOST_PER_CALL = 500, 100
-- The hash `stats` has the counters and the labels. It outlives its last change by this long.
local STATS_SECONDS = 86400
-- A wait is counted under `le<n>` for the first of these bounds, in ms, that it is within.
local WAIT_BOUNDS = {10, 100, 1000, 10000, 60000, 600000, 3600000}
local NO_LINE, PAGE, MOST_LANES = Util.digits(9e15), 64, 16

function Ledger.count(tx, field, amount)
  tx:run('HINCRBY', 'stats', field, amount)
  tx:run('EXPIRE', 'stats', STATS_SECONDS)
end

local function has_room_for(tx, name, kind, is_per_call)
  if tx:run('HEXISTS', 'stats', 'label|' .. name) == 1 then return true end
  local counter = 'labels|' .. (is_per_call and 'per_call' or kind)
  local count = tonumber(tx:run('HGET', 'stats', counter) or 0)
  if count >= (is_per_call and MOST_PER_CALL or MOST_OF_A_KIND) then return false end
  tx:run('HSET', 'stats', 'label|' .. name, 1)
  Ledger.count(tx, counter, 1)
  return true
end

local function label_of(tx, limit)
  local name = limit.family or limit.id
  tx.family_labels = tx.family_labels or {}
  if not tx.family_labels[name] then
    local kind = name:match('^%a*')
    local label = has_room_for(tx, name, kind, limit.per_call) and name or kind .. ':*'
    if label ~= name then Ledger.count(tx, 'label|' .. label, 1) end
    tx.family_labels[name] = label
  end
  return tx.family_labels[name]
end

function Ledger.mark(tx, limit)
  if limit.changed then return end
  limit.changed, tx.marked = true, (tx.marked or 0) + 1
  -- The family is for a limit that is gone before the ledger has seen it.
  local family = not limit.per_call and (limit.family or limit.id) or ''
  add(tx.meta, 'changed', tx:run('HSET', 'changed', limit.id, family))
end

-- The counts wait in the limit's own record, which is written anyway.
function Ledger.note_wait(limit, waited)
  local bound = 'inf'
  for i = 1, #WAIT_BOUNDS do
    if waited <= WAIT_BOUNDS[i] then
      bound = WAIT_BOUNDS[i]
      break
    end
  end
  limit.waits = limit.waits or {}
  add(limit.waits, 'le' .. bound, 1)
  add(limit.waits, 'wait_ms', waited)
end

function Ledger.count_waits(tx, limit)
  local label = label_of(tx, limit)
  for what, amount in pairs(limit.waits) do Ledger.count(tx, what .. '|' .. label, amount) end
  limit.waits = nil
end

-- As operators see it: for a rate, the units that count against it.
function Ledger.used(limit)
  return limit.per and Rate.used(limit) or (limit.used or 0) + (limit.reserved or 0)
end

function Ledger.holders(limit) return (limit.holders or 0) - (limit.lent or 0) end

function Ledger.waiting(limit) return (limit.waiting or 0) + (limit.urgent or 0) end

-- When the call that has waited longest among the heads of the limit's lines joined its line. Under
-- `fair`, every call with a turn counts.
function Ledger.waiting_since(tx, limit)
  local since
  local function look_at(entry)
    local head = entry and Records.find(tx, 'calls', Line.id_in(entry))
    if head and head.joined then since = math.min(since or Util.NEVER, head.joined) end
  end
  if limit.urgent then look_at(tx:run('ZRANGE', 'urgent:' .. limit.id, 0, 0)[1]) end
  if limit.waiting then
    local lanes = limit.mixed and MOST_LANES or 1
    Line.each_lane(tx, limit, function(_, entry) look_at(entry) end, lanes)
  end
  return since and math.min(since, Fair.oldest_arrival(tx, limit) or since)
end

local function share_of(tx, limit)
  local label = label_of(tx, limit)
  local share = {id = limit.id, label = label}
  if limit.family ~= label then share.family = limit.family end
  if not Limit.is_in_use(limit) then
    share.empty_at = limit.per and Rate.empty_at(tx, limit)
    return share.empty_at and share
  end
  local since, rule = Ledger.waiting_since(tx, limit), Limit.rule(tx, limit)
  share.listed, share.length = since and Util.digits(since * 1000) or NO_LINE, limit.waiting
  share.amounts = label == limit.id and not limit.family and {alone = 1} or {
    keys = 1, size = rule.size, used = Ledger.used(limit), holders = Ledger.holders(limit),
    waiting = Ledger.waiting(limit), rate = limit.min_rate and rule.rate,
  }
  return share
end

-- The sorted sets in which the share is, each with its score.
local function listings(share)
  local scores = {}
  if share.length then scores['line-lengths'] = -share.length end
  if share.empty_at then
    scores.buckets = share.empty_at
    if share.label ~= share.id then scores['buckets:' .. share.label] = share.empty_at end
  elseif share.listed then
    scores.limits = share.listed
    if share.amounts.keys then scores['family:' .. share.label] = share.listed end
    if share.family then scores['family:' .. share.family] = share.listed end
  end
  return scores
end

local function add_to_totals(tx, share, sign)
  if not share.amounts then return end
  local totals = Records.find(tx, 'families', share.label) or {id = share.label}
  for name, amount in pairs(share.amounts) do add(totals, name, sign * amount) end
  if totals.keys or totals.alone then Records.put(tx, 'families', totals)
  else Records.delete(tx, 'families', share.label) end
end

local function update(tx, id)
  local limit, before = Limit.find(tx, id), Records.find(tx, 'shares', id) or NONE
  local share = limit and share_of(tx, limit)
  local old_scores, scores = listings(before), listings(share or NONE)
  for key, score in pairs(scores) do
    if old_scores[key] ~= score then tx:run('ZADD', key, score, id) end
  end
  for key in pairs(old_scores) do
    if not scores[key] then tx:run('ZREM', key, id) end
  end
  add_to_totals(tx, before, -1)
  add_to_totals(tx, share or NONE, 1)
  if limit and limit.waits then Ledger.count_waits(tx, limit) end
  if share then
    limit.changed = nil
    Limit.touch(tx, limit)
    Records.put(tx, 'shares', share)
  else
    Records.delete(tx, 'limit:', id)
    Records.delete(tx, 'shares', id)
  end
end

-- Returns how many limits it has dealt with, which is at most `count`.
function Ledger.catch_up(tx, count)
  local found, ids = tx:run('HRANDFIELD', 'changed', count, 'WITHVALUES'), {}
  for i = 1, #found, 2 do ids[#ids + 1] = found[i] end
  Records.prefetch(tx, 'shares', ids)
  for i, id in ipairs(ids) do
    if found[2 * i] ~= '' then label_of(tx, {family = found[2 * i]}) end
    update(tx, id)
  end
  tx:run_all('HDEL', 'changed', ids)
  tx.meta.changed = #ids >= count and tx:run('HLEN', 'changed') or nil
  return #ids
end

-- Deletes up to `count` idle rates that have nothing left to say, and returns their number.
function Ledger.sweep_rates(tx, count)
  local ids = tx:run('ZRANGEBYSCORE', 'buckets', '-inf', tx.now, 'LIMIT', 0, count)
  for _, id in ipairs(ids) do
    if not Records.find(tx, 'shares', id) then tx:run('ZREM', 'buckets', id) end
    update(tx, id)
  end
  return #ids
end

-- Visits a page of the limits in use that are in the list `key`, or may be once the ledger has
-- caught up. Returns the `position` of the next page, or nil after the last.
function Ledger.walk(tx, key, position, visit)
  local is_in_list, cursor = unpack(position or {false, '0'})
  local page = is_in_list and tx:run('ZSCAN', key, cursor, 'COUNT', PAGE)
    or tx:run('HSCAN', 'changed', cursor, 'COUNT', PAGE)
  for i = 1, #page[2], 2 do
    local is_other_family = not is_in_list and key ~= 'limits'
      and page[2][i + 1] ~= '' and 'family:' .. page[2][i + 1] ~= key
    local limit = not is_other_family and Limit.find(tx, page[2][i])
    if limit then visit(limit) end
  end
  cursor = tostring(page[1])
  -- One page is a script's worth of work.
  if #page[2] > PAGE then tx.steps = math.min(tx.steps, PAGE / 4) end
  if cursor ~= '0' then return {is_in_list, cursor} end
  if not is_in_list then return {true, '0'} end
end
