-- The phases of the migration that move everything but the calls. Each does one page, and returns
-- the cursor of its next, or nil after its last.
local Keys = ...
local Memory = require('base.memory')
local Records = require('base.records')
local Util = require('base.util')
local Limit = require('core.limit')
local Rate = require('core.rate')
local Timer = require('core.timer')
local Calls = require('migrations.calls')
local Format1 = require('migrations.format1')

local PAGE = 100
-- What a key of these kinds holds is the same in both formats.
local UNCHANGED = {
  messages = true, items = true, parts = true, runs = true, ['idle-runs'] = true,
  ['run-items'] = true, ['run-backlog'] = true, ['run-ended'] = true, ['run-failed'] = true,
  ['run-news'] = true,
}

local function next_cursor(page) return tostring(page[1]) ~= '0' and tostring(page[1]) or nil end

local function scan(tx, cursor, visit)
  local prefix = Format1.key(tx, '')
  local page = redis.call('SCAN', cursor or '0', 'MATCH', prefix .. '*', 'COUNT', 2 * PAGE)
  for _, key in ipairs(page[2]) do
    -- A scan can return a key twice.
    if redis.call('EXISTS', key) == 1 then visit(key, key:sub(#prefix + 1)) end
  end
  return next_cursor(page)
end

local function move_run(tx, key, id)
  local run, life = cjson.decode(redis.call('GET', key)), redis.call('PTTL', key)
  Format1.rename(run, 'turn', 'entering')
  run.expires = life > 0 and math.ceil(tx.now + life) or nil
  for _, stage in ipairs(run.stages) do
    local routes = stage.routes and {}
    for route in pairs(stage.routes or Util.NONE) do routes[Format1.route(tx, route)] = true end
    stage.routes = routes
  end
  tx:run('SET', 'run:' .. id, cjson.encode(run))
  tx:run('RPUSH', 'migrating-runs', id)
  if run.stopped then Timer.resume(tx, 'sweep', id) end
  if run.active then Timer.resume(tx, 'feed', id) end
end

local function move_rate(tx, key, id)
  local old = cjson.decode(redis.call('GET', key))
  if not old.per or Limit.find(tx, id) then return end
  old.id = id
  local limit = Records.put(tx, 'limit:', Limit.blank(old))
  limit.resume_at, limit.learned = old.resume_at, old.learned
  if old.learned then old.learned.at = tx.whole_now end
  local leaked = old.level and math.max(0, tx.now - tonumber(old.at)) * Limit.rule(tx, limit).leak
  if leaked and old.level > leaked then Rate.charge(tx, limit, old.level - leaked) end
end

local function move_memory(tx, key, kind, id)
  local text, life = redis.call('GET', key), redis.call('PTTL', key)
  if kind == 'tombstone' then
    tx:run('ZADD', 'tombstones', math.ceil(tx.now + life), (text == '1' and '+' or '') .. id)
  elseif kind == 'joined' then
    Memory.set(tx, 'joined:' .. id, text, life)
  else
    local subject = cjson.decode(id)
    if type(subject) == 'table' then subject = Util.label(id, 20) end
    Memory.set(tx, 'newest:' .. subject, text, life)
  end
end

-- These come first, since the size of a rate decides how fast it has drained.
function Keys.move_overrides(tx, cursor)
  local page = redis.call('HSCAN', Format1.key(tx, 'overrides'), cursor or '0', 'COUNT', PAGE)
  for i = 1, #page[2], 2 do
    local name, expires = page[2][i], cjson.decode(page[2][i + 1]).expires
    tx:run('HSET', 'overrides', name, page[2][i + 1])
    tx.meta.overrides = true
    if expires then Timer.at(tx, expires, 'expire', name) end
  end
  return next_cursor(page)
end

local function move_key(tx, key, name)
  local kind, id = name:match('^([^:]*):?(.*)$')
  if UNCHANGED[kind] then
    redis.call('RENAME', key, tx.prefix .. name)
    tx:run('PERSIST', name)
  elseif kind == 'limit' then
    move_rate(tx, key, id)
  elseif kind == 'run' then
    move_run(tx, key, id)
  elseif kind == 'tombstone' or kind == 'joined' or kind == 'newest' then
    move_memory(tx, key, kind, id)
  end
end

function Keys.move_keys(tx, cursor)
  return scan(tx, cursor, function(key, name)
    if not pcall(move_key, tx, key, name) then tx:report('key ' .. name .. ' of format 1') end
  end)
end

-- Work that was left for a timer. The timers of calls move with their calls.
function Keys.move_chores(tx, cursor)
  local page = redis.call('ZSCAN', Format1.key(tx, 'timers'), cursor or '0', 'COUNT', 5 * PAGE)
  for i = 1, #page[2], 2 do
    local chore, given = page[2][i]:gsub('^item:', ''):match('^(%a+):(%[.*)$')
    given = (chore == 'revoke' or chore == 'purge' or chore == 'delete') and cjson.decode(given)
    if given then
      Timer.resume(tx, chore == 'delete' and 'delete_parts' or chore, given[1], given[2],
        chore ~= 'purge' and given[3] or nil)
    end
  end
  return next_cursor(page)
end

local function convert_split(tx, split)
  Format1.rename(split, 'turn', 'entering')
  if split.join then Format1.convert_call(tx, split.join) end
  local is_new = split.needs and split.needs[1] and split.needs[1].keep
  Format1.convert_needs(split.needs)
  if is_new then Calls.restore_permits(tx, split) end
  return split
end

-- The records that a run keeps: those of the calls that have not entered, and of its splits.
function Keys.convert_runs(tx, cursor)
  local id = tx:run('LINDEX', 'migrating-runs', 0)
  if not id then return nil end
  local key, calls_and_splits = 'run-items:' .. id, '[cs][ap]l*'
  local page = tx:run('HSCAN', key, cursor or '0', 'MATCH', calls_and_splits, 'COUNT', 2 * PAGE)
  for i = 1, #page[2], 2 do
    local field, record = page[2][i], cjson.decode(page[2][i + 1])
    local convert = field:sub(1, 5) == 'call:' and Format1.convert_call or convert_split
    tx:run('HSET', key, field, cjson.encode(convert(tx, record)))
  end
  if not next_cursor(page) then tx:run('LPOP', 'migrating-runs') end
  return tostring(page[1])
end

function Keys.delete_old(tx, cursor)
  return scan(tx, cursor, function(key) redis.call('UNLINK', key) end)
end
