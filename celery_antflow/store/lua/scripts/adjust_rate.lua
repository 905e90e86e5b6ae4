-- Corrects what a rate has admitted, or holds everyone back, those who already wait too.
-- A back-off also lowers an adaptive rate.
-- in:  need, and either backoff (ms), or amount with a unique id, and for a refund perhaps
--      charged (the token of the permit that was charged)
-- out: {}
local Script = ...
local Memory = require('base.memory')
local Commit = require('core.commit')
local Limit = require('core.limit')
local Rate = require('core.rate')
local Adaptive = require('policies.adaptive')

-- For how many ms a second sending of one correction is recognised.
local MEMORY = 120000

function Script.run(tx, input)
  tx:write_even_if_full()
  local limit = Limit.of(tx, input.need)
  if input.backoff then
    if input.need.min_rate then Adaptive.fall(tx, Limit.declare(tx, input.need), input.backoff) end
    Rate.hold_back(tx, limit, input.backoff)
  elseif not Memory.get(tx, 'adjusted:' .. input.id) then
    Memory.set(tx, 'adjusted:' .. input.id, '', MEMORY)
    Rate.charge(tx, limit, input.amount, input.charged and math.floor(input.charged / 1000))
  end
  Limit.unsettle(tx, limit)
  Commit.run(tx)
  return '{}'
end
