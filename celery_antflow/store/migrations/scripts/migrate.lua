-- Does one step of the migration from format 1. Any process can do the next.
--
-- The first step marks the namespace as format 2, which older processes take for an absent store.
-- Until the last, `meta.migration` has the phase and its cursor, and no other script runs.
-- in:  broker (the `~broker|` of the caller's routes, if it is a worker)
-- out: {done}, {} if there is more to do, {old_leases}: how many older processes are still alive,
--      or {needs_worker}
local Script = ...
local Util = require('base.util')
local Commit = require('core.commit')
local Calls = require('migrations.calls')
local Format1 = require('migrations.format1')
local Keys = require('migrations.keys')

local PHASES = {
  Keys.move_overrides, Keys.move_keys, Keys.move_chores, Keys.convert_runs, Calls.load, Calls.admit,
  Keys.delete_old,
}

Script.reads_any_format = true

local function begin(tx, broker)
  local alive = redis.call('ZCOUNT', Format1.key(tx, 'leases'), '(' .. tx.whole_now, '+inf')
  if alive > 0 then return {old_leases = alive} end
  -- Only a worker knows to which broker the calls of the first release belong.
  if not broker and Format1.has_any(tx, 'calls', 'runs', 'idle-runs') then
    return {needs_worker = true}
  end
  tx.meta = {
    format = 2, sequence = tx.meta.sequence, born = Util.digits(tx.now * 1000),
    migration = {phase = 1, broker = broker},
  }
end

function Script.run(tx, input)
  local refusal = tx.meta.format == 1 and begin(tx, input.broker)
  if refusal then return cjson.encode(refusal) end
  local migration = tx.meta.migration
  if not migration then return '{"done":true}' end
  tx:write_even_if_full()
  migration.cursor = PHASES[migration.phase](tx, migration.cursor)
  if not migration.cursor then migration.phase = migration.phase + 1 end
  if not PHASES[migration.phase] then tx.meta.migration = nil end
  Commit.run(tx)
  return '{}'
end
