-- Format 1, in which releases before 0.2 kept their data: its keys, and how its records differ.
local Format1 = ...
local Util = require('base.util')

local NONE = Util.NONE
local CALL_FIELDS = {
  late = 'acks_late', patience = 'timeout', impatient = 'timeout_fate', unacked = 'copy_window',
  merged = 'has_new_message',
}

function Format1.key(tx, name) return tx.root .. '1:' .. name end

function Format1.has_any(tx, ...)
  local keys = {}
  for i, name in ipairs({...}) do keys[i] = Format1.key(tx, name) end
  return redis.call('EXISTS', unpack(keys)) > 0
end

-- Its `meta` expires while it is idle, and other keys can outlast that.
function Format1.is_present(tx)
  return Format1.has_any(tx, 'calls', 'leases', 'overrides', 'buckets', 'runs', 'idle-runs')
end

function Format1.rename(record, old, new)
  if record[old] ~= nil then record[new], record[old] = record[old], nil end
end

-- The first release named no broker in a route.
function Format1.route(tx, route)
  if route:find('^[^|]*~%x+|') then return route end
  local group, queue = route:match('^([^|]*)|(.*)$')
  return group and group:gsub('~', '_') .. tx.meta.migration.broker .. queue or route
end

function Format1.convert_needs(needs)
  for _, need in ipairs(needs or NONE) do
    Format1.rename(need, 'keep', 'place')
    if need.merge_key then need.merge_key, need.key, need.ordered = nil, true, true end
  end
end

local function convert_item(tx, item)
  Format1.rename(item, 'patience', 'timeout')
  Format1.rename(item, 'turn', 'is_entering')
  if item.part then Format1.rename(item.part, 'turn', 'is_entering') end
  local report = item.staged or NONE
  if type(item.entry) == 'table' then Format1.convert_call(tx, item.entry) end
  if report.call then Format1.convert_call(tx, report.call) end
  if report.split then
    Format1.convert_call(tx, report.split.join)
    Format1.convert_needs(report.split.needs)
  end
end

-- Gives a call's record today's names, whether or not the call has entered. It may be repeated.
function Format1.convert_call(tx, call)
  for old, new in pairs(CALL_FIELDS) do Format1.rename(call, old, new) end
  call.route = call.route and Format1.route(tx, call.route)
  Format1.convert_needs(call.needs)
  if call.merge and call.merge.retry then call.retry, call.merge.retry = true, nil end
  for _, need in ipairs(call.needs) do
    if call.any_group and need.id:sub(1, 5) == 'task:' then
      need.per_group, call.any_group = true, nil
    end
  end
  if call.item then convert_item(tx, call.item) end
  return call
end
