-- Calls that have failed for good, kept by task id so that an operator can send them again.
--
-- The hash `failed` has their records and `failed-messages` their messages. They are sorted by the
-- time of failing in `failed-order`, and by the end of their keeping in `failed-expiry`.
local Failed = ...
local Util = require('base.util')
local Call = require('core.call')
local Conflict = require('policies.conflict')

local MOST_CALLS, MOST_BYTES = 10000, 64 * 1024 * 1024
local MOST_EVICTED = 100

-- They must never be what fills a small store.
local function most_bytes()
  local is_known, info = pcall(redis.call, 'INFO', 'memory')
  local limit = is_known and tonumber(info:match('maxmemory:(%d+)')) or 0
  return limit > 0 and math.min(MOST_BYTES, limit / 8) or MOST_BYTES
end

local function read(tx, task_id)
  local is_json, record = pcall(cjson.decode, tx:run('HGET', 'failed', task_id))
  return is_json and record or nil
end

-- With `failed`, it forgets only the failure of that time. Returns whether there was one.
function Failed.forget(tx, task_id, failed)
  local record = read(tx, task_id)
  if failed and not (record and record.failed == failed) then return false end
  for _, key in ipairs({'failed', 'failed-messages'}) do tx:run('HDEL', key, task_id) end
  for _, key in ipairs({'failed-order', 'failed-expiry'}) do tx:run('ZREM', key, task_id) end
  Util.add(tx.meta, 'failed_bytes', record and -record.bytes or 0)
  return record ~= nil
end

-- Forgets the oldest until `bytes` more fit. Returns whether they do.
local function make_room(tx, bytes)
  tx.most_failed_bytes = tx.most_failed_bytes or most_bytes()
  local room = tx.most_failed_bytes - bytes
  for _ = 1, room > 0 and MOST_EVICTED or 0 do
    local count = tx:run('ZCARD', 'failed-order')
    if count == 0 then tx.meta.failed_bytes = nil end
    if count < MOST_CALLS and (tx.meta.failed_bytes or 0) <= room then return true end
    Failed.forget(tx, tx:run('ZRANGE', 'failed-order', 0, 0)[1])
  end
  return false
end

function Failed.keep(tx, call, leave)
  local message, task_id, now = Call.message(tx, call.id), call.task_id, tx.whole_now
  local record = {
    name = call.name, task_id = task_id, route = call.route, error = cjson.decode(leave.error),
    entered = call.since, failed = now, bytes = #message + #leave.error,
    expires = math.floor(math.min(now + leave.keep_for, 9e12)),
  }
  for _, need in ipairs(call.needs) do
    if need.key and Conflict.is_mutex(need) then record.keeps_order = true end
  end
  if tx:run('HEXISTS', 'failed', task_id) == 1 then Failed.forget(tx, task_id) end
  if message == '' or not make_room(tx, record.bytes) then return end
  tx:run('HSET', 'failed', task_id, cjson.encode(record))
  tx:run('HSET', 'failed-messages', task_id, message)
  tx:run('ZADD', 'failed-order', tx.now, task_id)
  tx:run('ZADD', 'failed-expiry', record.expires, task_id)
  Util.add(tx.meta, 'failed_bytes', record.bytes)
  Conflict.on_failure(tx, call, leave.keep_for)
end

-- Returns how many it has forgotten, which is at most `count`.
function Failed.sweep(tx, count)
  local task_ids = tx:run('ZRANGEBYSCORE', 'failed-expiry', '-inf', tx.now, 'LIMIT', 0, count)
  for _, task_id in ipairs(task_ids) do Failed.forget(tx, task_id) end
  return #task_ids
end
