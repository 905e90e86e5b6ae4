-- What a pipeline's `fair` and `mutex` come to for one item. Its calls, its parts' calls and its
-- splits all have the same `keys`:
--   fair        its key and weight, for each call whose task has none of its own
--   mutex       a place that it takes before any other, and keeps to its end
--   conflict    'skip', 'latest' or 'replace'
--   tag         is the same for all of the pipeline's items that have this mutex
--   room        a place among its tenant's own, which it keeps until the parts of the stage
--               `last_split` have all moved on. An item that has split waits there, and not in the
--               splitting stage, where it would hold up other tenants.
--   number      the store adds it when the item first asks for the mutex
--
-- Under 'latest' and 'replace', the hash `newest-items` has the number of each tag's newest item
-- until that ends. If it fails, the number is remembered, since only the newest may be retried.
local Keys = ...
local Memory = require('base.memory')
local Util = require('base.util')
local Call = require('core.call')
local Limit = require('core.limit')
local Run = require('pipeline.run')

local NEWEST, FAILED = 'newest-items', 'failed-item:'
-- For how many ms a failure is remembered if its run is kept for ever.
local LONGEST_MEMORY = 30 * 86400000

local function has_rivals(keys) return keys and keys.conflict and keys.conflict ~= 'skip' end

-- Puts the item's own places before the `needs` of a call or a split in this stage.
function Keys.add_places(keys, needs, stage)
  local function put_first(place)
    for i = #needs, 1, -1 do
      if needs[i].id == place.id then table.remove(needs, i) end
    end
    table.insert(needs, 1, Util.copy(place))
    needs[1].carry = true
  end
  if keys.room and stage <= keys.last_split then put_first(keys.room) end
  if keys.mutex then put_first(keys.mutex) end
end

-- A part's task may name the mutex that its item holds. The parts then take one of their own.
function Keys.rename_mutex(keys, call)
  local need = keys.mutex and Call.need_of(call, keys.mutex.id)
  if need and not need.place then need.id = need.id .. '/parts' end
end

-- Whether a newer item will have to find this call.
function Keys.needs_tag(keys, call)
  if not has_rivals(keys) then return false end
  return keys.conflict == 'replace' or Call.need_of(call, keys.mutex.id) ~= nil
end

-- `holder` is a call or a split. Under 'latest', an item that has the mutex goes on to its end.
function Keys.is_superseded(tx, keys, holder)
  if not has_rivals(keys) then return false end
  if keys.conflict == 'latest' then
    local need = holder.needs and Call.need_of(holder, keys.mutex.id)
    if not need or need.held then return false end
  end
  return tx:run('HGET', NEWEST, keys.tag) ~= keys.number
end

function Keys.dropped(run, keys, fate)
  return {state = 'cancelled', fate = fate, limit = keys.mutex.id, name = run.pipeline}
end

-- Whether a newer item has come since the one with these keys failed.
function Keys.is_stale(tx, keys)
  return has_rivals(keys) and Memory.get(tx, FAILED .. keys.tag) ~= keys.number or nil
end

-- The item is about to ask for its mutex, anew or for a retry. Returns its outcome if it may not.
function Keys.admit(tx, run, keys)
  if not (keys and keys.conflict) then return nil end
  local is_retry = keys.number ~= nil
  keys.number = keys.number or tx:next_number()
  if keys.conflict == 'skip' then
    local limit = not is_retry and Limit.find(tx, keys.mutex.id)
    return limit and (limit.holders or limit.waiting) and Keys.dropped(run, keys, 'skipped') or nil
  end
  if is_retry and Keys.is_stale(tx, keys) then return Keys.dropped(run, keys, 'superseded') end
  Memory.forget(tx, FAILED .. keys.tag)
  tx:run('HSET', NEWEST, keys.tag, keys.number)
  Run.sweep(tx, run.id, '', keys.tag)
end

function Keys.on_end(tx, run, keys, has_failed)
  if not has_rivals(keys) or tx:run('HGET', NEWEST, keys.tag) ~= keys.number then return end
  tx:run('HDEL', NEWEST, keys.tag)
  if has_failed then Memory.set(tx, FAILED .. keys.tag, keys.number, run.keep or LONGEST_MEMORY) end
end
