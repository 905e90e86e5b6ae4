-- An operator's say on a limit or a family: `size`, which may have an end (`expires`), and
-- `paused`.
local Override = ...
local Records = require('base.records')
local Util = require('base.util')
local Limit = require('core.limit')
local Timer = require('core.timer')
local Ledger = require('inspect.ledger')
local Skips = require('workers.skips')

-- What is set under exactly this name now.
function Override.named(tx, name)
  local stored = Records.find(tx, 'overrides', name) or Util.NONE
  local has_size = (stored.expires or Util.NEVER) > tx.now
  return {
    paused = stored.paused, size = has_size and stored.size or nil,
    expires = has_size and stored.expires or nil,
  }
end

-- A size for one key beats its family's, and a pause of either holds.
function Override.of(tx, limit)
  local own = Override.named(tx, limit.id)
  if not limit.family then return own end
  local family = Override.named(tx, limit.family)
  local override = own.size and own or family
  override.paused = own.paused or family.paused
  return override
end

-- Has the lines of a family's limits follow its new size, a page at a time.
function Override.apply(tx, name, position)
  position = Ledger.walk(tx, 'family:' .. name, position, function(limit)
    if limit.family == name then Limit.review(tx, limit) end
  end)
  if position then Timer.resume(tx, 'resize', name, position) end
end

-- `override` replaces what was set under this name.
function Override.set(tx, name, override)
  -- A bucket has leaked at the old rate until now.
  local limit = Limit.find(tx, name)
  Timer.forget(tx, 'expire', name)
  if override.expires then Timer.at(tx, override.expires, 'expire', name) end
  if next(override) then
    override.id, tx.meta.overrides = name, true
    Records.put(tx, 'overrides', override)
  else
    Records.delete(tx, 'overrides', name)
  end
  tx.rules = {}
  if limit then Limit.review(tx, limit) end
  Override.apply(tx, name)
  -- Calls that lack a per-worker permit are in no line, so their workers must look again.
  for _, id in ipairs(tx:run('SMEMBERS', 'workers:')) do Skips.reopen(tx, id) end
end

function Override.expire(tx, name) Override.set(tx, name, Override.named(tx, name)) end
