-- What operators see of some limits. Changes nothing.
-- in:  ids
-- out: {now, limits}: those that are in use, or have a bucket or an operator's value
local Script = ...
local Records = require('base.records')
local Limit = require('core.limit')
local Rate = require('core.rate')
local Ledger = require('inspect.ledger')
local Override = require('policies.override')

local function describe(tx, id)
  local limit = Limit.find(tx, id)
  if not (limit and (Limit.is_in_use(limit) or (limit.per and Rate.empty_at(tx, limit)))) then
    local own = Override.named(tx, id)
    if not next(own) then return nil end
    return {
      id = id, size = own.size, override = own.size, expires = own.expires, paused = own.paused,
    }
  end
  local rule, override = Limit.rule(tx, limit), Override.of(tx, limit)
  local share = Records.find(tx, 'shares', id)
  local room_in = limit.per and limit.waiting and rule.capacity > 0
    and Limit.delay(tx, limit, 0, math.min(1, rule.largest))
  return {
    id = id, family = limit.family, size = rule.size, declared = limit.size, per = limit.per,
    paused = rule.paused, override = override.size, expires = override.expires,
    used = Ledger.used(limit), holders = Ledger.holders(limit), label = share and share.label,
    rate = limit.min_rate and rule.rate, min_rate = limit.min_rate, room_in = room_in or nil,
    waiting = Ledger.waiting(limit), in_line = limit.waiting,
    since = Ledger.waiting_since(tx, limit),
    resume_at = (limit.resume_at or 0) > tx.now and limit.resume_at or nil,
    in_use = Limit.is_in_use(limit) and true,
  }
end

function Script.run(tx, input)
  local limits = {}
  for _, id in ipairs(input.ids) do limits[#limits + 1] = describe(tx, id) end
  return cjson.encode({now = math.floor(tx.now), limits = limits})
end
