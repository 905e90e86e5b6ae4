-- The end of every script that changes anything: it lets the lines move, and writes all back.
local Commit = ...
local Index = require('base.index')
local Memory = require('base.memory')
local Records = require('base.records')
local Admission = require('core.admission')
local Call = require('core.call')
local Limit = require('core.limit')
local Timer = require('core.timer')
local Tombstones = require('core.tombstones')
local Ledger = require('inspect.ledger')
local Failed = require('policies.failed')
local Run = require('pipeline.run')
local Lease = require('workers.lease')
local News = require('workers.news')
local Offers = require('workers.offers')
local Ready = require('workers.ready')

local PAGE, MOST_CHANGED = 100, 1000
local UPKEEP_INTERVAL, BETWEEN_PAGES = 2000, 20
-- The namespace keeps its `meta` for as long as it has any of these.
local LASTING = {
  'leases', 'calls', 'overrides', 'limits', 'changed', 'buckets', 'memory', 'tombstones', 'failed',
  'runs', 'idle-runs',
}

-- Does a page of what no call waits for: it brings monitoring up to date, and deletes what has been
-- kept for long enough. Any script does this now and then, so it needs no worker.
local function upkeep(tx)
  local done = math.max(
    Ledger.catch_up(tx, PAGE + (tx.marked or 0)), Ledger.sweep_rates(tx, PAGE),
    Memory.sweep(tx, PAGE), Tombstones.sweep(tx, PAGE), Failed.sweep(tx, PAGE),
    Run.expire(tx, PAGE))
  tx.is_behind = done >= PAGE
  tx.meta.upkeep_at = math.floor(tx.now + (tx.is_behind and BETWEEN_PAGES or UPKEEP_INTERVAL))
end

local function is_empty(tx)
  local keys = {}
  for i, name in ipairs(LASTING) do keys[i] = tx.prefix .. name end
  return redis.call('EXISTS', unpack(keys)) == 0
end

-- Writes back what a script has changed. `tx.strings` may have further whole keys and values.
function Commit.save(tx)
  local meta, strings = tx.meta, tx.strings or {}
  Limit.save_all(tx)
  local upkeep_in = (meta.upkeep_at or 0) - tx.now
  -- The store's clock may have been set back.
  local has_upkeep = tx.wants_upkeep or upkeep_in <= 0 or upkeep_in > UPKEEP_INTERVAL
    or (meta.changed or 0) > MOST_CHANGED
  if tx.tombstones then Tombstones.save_all(tx) end
  if has_upkeep then upkeep(tx) end
  if tx.messages then Call.save_messages(tx) end
  Index.flush_all(tx)
  local was_empty = meta.is_empty
  meta.is_empty = nil
  local text = cjson.encode(meta)
  if text ~= tx.stored_meta then
    local count = #strings
    strings[count + 1], strings[count + 2] = tx.meta_key, text
  end
  Records.save_all(tx, strings)
  if (has_upkeep or was_empty) and not meta.migration and is_empty(tx) then
    -- An empty namespace keeps its sequence for a while, in case the store's clock is set back.
    meta.is_empty = true
    redis.call('SET', tx.meta_key, cjson.encode(meta), 'EX', 3600)
  end
end

-- Does all that is left but the writing. Returns in how many ms the caller, if it has a `lease`,
-- should run the timers.
function Commit.prepare(tx, lease)
  Admission.settle(tx)
  if tx.wanted then Offers.wake_listeners(tx) end
  if tx.news then News.leave(tx) end
  if tx.records['run:'] then Run.save_all(tx) end
  if tx.records.queues then Ready.save_all(tx) end
  if tx.woken then Lease.send_wake_ups(tx) end
  return Timer.appoint(tx, lease)
end

function Commit.run(tx, lease)
  local due = Commit.prepare(tx, lease)
  Commit.save(tx)
  return lease and tx.is_behind and math.min(due or BETWEEN_PAGES, BETWEEN_PAGES) or due
end
