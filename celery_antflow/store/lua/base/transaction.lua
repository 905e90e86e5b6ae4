-- One run of a script. Every function gets it as `tx`, and keeps all its state there.
-- KEYS[1]  the namespace's `meta` key. All other keys share its hash tag; see docs/architecture.md
-- ARGV[1]  the time in ms, or '' for the store's own clock
-- ARGV[2]  the script's input, as JSON; any further arguments are its payloads
--
-- The record `meta` has the format, when it was `born` and the last number drawn. It also has hints
-- that spare most scripts a read: `due` (the first timer), `overrides` and `endings` (whether there
-- may be any). Each renewal of a lease corrects the hints.
local Transaction = ...
local Util = require('base.util')
local Format1 = require('migrations.format1')

local FORMAT = 2
local STEPS = 48
-- Lua can pass about 8,000 arguments. An even number keeps pairs together.
local MOST_ARGUMENTS = 2000
local MOST_REPORTS = 8
local instance = {__index = Transaction}

local function store_time()
  local time = redis.call('TIME')
  return time[1] * 1000 + time[2] / 1000
end

local function read_meta(tx)
  local stored = redis.pcall('GET', tx.meta_key)
  local is_json, meta = pcall(cjson.decode, stored)
  if is_json and type(meta) == 'table' and meta.format then
    tx.meta, tx.stored_meta = meta, stored
    return
  end
  -- This raises an error that reading `meta` may have met, such as that of an ACL.
  local has_overrides = tx:run('EXISTS', 'overrides') == 1
  tx.meta = {format = Format1.is_present(tx) and 1 or FORMAT, overrides = has_overrides or nil}
  tx.meta.born = Util.digits(tx.now * 1000)
  if stored then tx:report('meta') end
end

function Transaction.begin(keys, arguments, reads_any_format, is_function)
  local root = keys[1]:sub(1, -5)
  local now = tonumber(arguments[1]) or store_time()
  local tx = setmetatable({
    meta_key = keys[1], root = root, prefix = root .. FORMAT .. ':', arguments = arguments,
    now = now, whole_now = math.floor(now), steps = STEPS, is_function = is_function,
    records = {}, indexes = {}, limits = {}, rules = {}, unsettled = {}, labels = {}, queues = {},
    -- Naming these now spares Lua the growing of this table, which costs as much as a command.
    meta = nil, stored_meta = nil, sequence = nil, messages = nil, tombstones = nil, news = nil,
    wanted = nil, announced = nil, paced = nil, strings = nil,
  }, instance)
  read_meta(tx)
  local format = tx.meta.migration and 'migrating' or tx.meta.format
  if format ~= FORMAT and not reads_any_format then
    error('ANTFLOW_FORMAT ' .. tostring(format) .. ' ', 0)
  end
  return tx
end

function Transaction:payload(number) return self.arguments[number + 2] end

-- Notes a key that is missing or damaged, for the next process that renews its lease to log.
function Transaction:report(what)
  local damage = self.meta.damage or {}
  if #damage < MOST_REPORTS then
    damage[#damage + 1] = "The store's " .. what .. ' was missing or damaged.'
  end
  self.meta.damage = damage
end

-- Runs a command on one of the namespace's keys. A key of the wrong type counts as lost.
function Transaction:run(verb, key, ...)
  local reply = redis.pcall(verb, self.prefix .. key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if tostring(reply.err):find('WRONGTYPE') then
    redis.call('DEL', self.prefix .. key)
    self:report('key ' .. key)
  end
  return redis.call(verb, self.prefix .. key, ...)
end

-- The same for a list of arguments of any length, even none.
function Transaction:run_all(verb, key, list)
  if #list <= MOST_ARGUMENTS then return list[1] and self:run(verb, key, unpack(list)) end
  for first = 1, #list, MOST_ARGUMENTS do
    self:run(verb, key, unpack(list, first, math.min(first + MOST_ARGUMENTS - 1, #list)))
  end
end

-- Uses one step of this script's allowance. When it returns false, the caller leaves the rest of
-- its work to a timer, which any process may run.
function Transaction:spend()
  self.steps = self.steps - 1
  return self.steps >= 0
end

-- For ranks, turns and fencing tokens. The numbers follow the clock, so they go on growing even
-- after the store has lost its data.
function Transaction:next_number()
  local last = self.sequence
    or math.max(tonumber(self.meta.sequence) or 0, math.floor(self.now * 1000) - 1)
  self.sequence = last + 1
  self.meta.sequence = Util.digits(self.sequence)
  return self.meta.sequence
end

-- `Util.label`, remembered for the rest of the script.
function Transaction:label(text)
  local label = self.labels[text] or Util.label(text)
  self.labels[text] = label
  return label
end

-- Returns Redis's complaint if it is out of memory. It must come before any write. A full Redis
-- refuses to call a function at all, and the caller then sends the script with EVAL.
function Transaction:refusal()
  if self.is_function then return nil end
  local meta = self.stored_meta or cjson.encode(self.meta)
  local reply = redis.pcall('SET', self.meta_key, meta, 'KEEPTTL')
  return type(reply) == 'table' and reply.err or nil
end

-- Past `maxmemory`, Redis lets a script go on once it has written. Renewals and releases must go
-- on, since they are what empties the store.
function Transaction:write_even_if_full()
  if not self.is_function then redis.call('DEL', self.prefix .. 'nothing') end
end
