-- A call's record, and the one function that moves it between states.
--
-- `CallRecord` in `store/protocol.py` describes the fields with which a call enters. A hold, which
-- is a `with` block or a direct call, has `hold` and no message. The store adds, among others:
--   state, joined  its state, and when it came into that state
--   rank, since    the number and the time of its arrival, or of its waking from a sleep
--   line           the limit for which it waits
--   lease, token   the process that has it, and the fencing token of its latest start
--   fate           why it will never run
--   deliveries     how many times in a row it was cut short and came back
local Call = ...
local Index = require('base.index')
local Records = require('base.records')
local Util = require('base.util')
local Line = require('core.line')
local Repair = require('core.repair')
local Timer = require('core.timer')
local Tombstones = require('core.tombstones')
local Batch = require('policies.batch')
local Item = require('pipeline.item')
local Endings = require('workers.endings')
local Lease = require('workers.lease')
local Ready = require('workers.ready')

local NONE = Util.NONE

-- docs/architecture.md shows this table, and a test keeps the two alike.
local MOVES = {
  admitting = 'waiting ready running snoozed gathered ending gone',
  waiting = 'admitting',
  ready = 'admitting',
  gathered = 'admitting running',
  running = 'admitting snoozed gone',
  snoozed = 'admitting ending',
  ending = 'admitting reporting gone',
  reporting = 'admitting ending snoozed gone',
}

local function own(tx, call, lease) Lease.own(tx, lease, call) end

local function disown(tx, call) Lease.disown(tx, call) end

-- Each state puts a call into its own index, and takes it out again. A call is `admitting` only
-- within a script, while it is in no index.
local STATES = {
  admitting = {},
  waiting = {
    enter = function(tx, call, need) Line.add(tx, call, need) end,
    exit = function(tx, call) Line.remove(tx, call) end,
  },
  ready = {
    enter = function(tx, call) Ready.add(tx, call) end,
    exit = function(tx, call, is_claimed) Ready.remove(tx, call, is_claimed) end,
  },
  gathered = {
    enter = function(tx, call) Batch.add(tx, call) end,
    exit = function(tx, call) Batch.remove(tx, call) end,
  },
  running = {enter = own, exit = disown},
  snoozed = {
    enter = function(tx, call, due) Timer.set(tx, call, 'wake', due) end,
    exit = function(tx, call) Timer.cancel(tx, call, 'wake') end,
  },
  ending = {
    enter = function(tx, call) Endings.add(tx, call) end,
    exit = function(tx, call) Endings.remove(tx, call) end,
  },
  reporting = {enter = own, exit = disown},
  gone = {enter = function(tx, call) Call.erase(tx, call) end},
}

for from, targets in pairs(MOVES) do
  for to in targets:gmatch('%a+') do STATES[from][to] = true end
end

-- `detail` is what the new state needs: the need that the call waits for, the lease that gets it,
-- or the time at which it wakes.
function Call.move(tx, call, state, detail)
  local from, to = STATES[call.state], STATES[state]
  if not from[state] then error('a call cannot go from ' .. call.state .. ' to ' .. state) end
  if from.exit then from.exit(tx, call, detail) end
  call.state, call.joined = state, tx.whole_now
  Records.touch(tx, 'calls', call.id)
  if not to.enter then return end
  if call.item then Item.on_move(tx, call) end
  to.enter(tx, call, detail)
end

-- Takes the call out of whatever it stands in. It keeps its permits.
function Call.detach(tx, call)
  if call.state ~= 'admitting' then Call.move(tx, call, 'admitting') end
end

function Call.find(tx, id)
  local call = Records.find(tx, 'calls', id)
  return call and STATES[call.state] and call.rank and type(call.needs) == 'table' and call or nil
end

-- To operators, a call that is being reported is still ending.
function Call.shown_state(call) return call.fate and 'ending' or call.state end

function Call.touch(tx, call) Records.touch(tx, 'calls', call.id) end

function Call.need_of(call, limit_id)
  for _, need in ipairs(call.needs) do
    if need.id == limit_id then return need end
  end
end

-- Runs `step(tx, call, ...)` and returns its value. Redis does not undo a script that fails, so an
-- error must not end this one. It ends the call instead.
function Call.attempt(tx, call, step, ...)
  local is_done, result = pcall(step, tx, call, ...)
  if is_done then return result end
  local problem = tostring(type(result) == 'table' and result.err or result)
  -- A command that the server forbids is no fault of the call.
  if problem:find('NOPERM') or problem:find('ACL') or problem:find('user executing') then
    error(result, 0)
  end
  Repair.salvage(tx, call.id, nil, problem)
end

function Call.message(tx, id)
  local message = tx.messages and tx.messages[id]
  if message == nil then message = tx:run('HGET', 'messages', id) end
  return message or ''
end

-- With `false`, it deletes the message.
function Call.set_message(tx, id, message)
  tx.messages = tx.messages or {}
  tx.messages[id] = message
end

function Call.save_messages(tx)
  local written, deleted = {}, {}
  for id, message in pairs(tx.messages) do
    if message then
      local count = #written
      written[count + 1], written[count + 2] = id, message
    else
      deleted[#deleted + 1] = id
    end
  end
  tx:run_all('HSET', 'messages', written)
  tx:run_all('HDEL', 'messages', deleted)
end

-- A tag goes with its call however that ends, so none can be left behind.
function Call.tag(tx, call, tag)
  call.tags = call.tags or {}
  call.tags[#call.tags + 1] = tag
  Index.add(tx, 'tags', tag .. call.id)
end

function Call.untag(tx, id, tag) Index.remove(tx, 'tags', tag .. id) end

-- Up to `count` calls with the tag, past the one whose id is `after`.
function Call.tagged(tx, tag, count, after)
  local calls = {}
  repeat
    local members = Index.range(tx, 'tags', tag, count, after and tag .. after)
    for _, member in ipairs(members) do
      local call = Call.find(tx, member:sub(#tag + 1))
      if call then calls[#calls + 1] = call else Index.remove(tx, 'tags', member) end
    end
  until calls[1] or not members[1]
  return calls
end

-- The new call is `admitting`.
function Call.create(tx, call, message)
  call.state, call.priority = 'admitting', call.priority or 0
  call.rank, call.since = tx:next_number(), tx.whole_now
  Records.put(tx, 'calls', call)
  if message then Call.set_message(tx, call.id, message) end
  for _, tag in ipairs(call.tags or NONE) do Index.add(tx, 'tags', tag .. call.id) end
  if call.copy_window then Tombstones.add(tx, call) end
end

-- Deletes the call's record, message and tags, and nothing else.
function Call.erase(tx, call)
  Records.delete(tx, 'calls', call.id)
  if not (call.hold or call.members) then Call.set_message(tx, call.id, false) end
  if call.copy_window then Tombstones.start_clock(tx, call) end
  for _, tag in ipairs(call.tags or NONE) do Call.untag(tx, call.id, tag) end
end
