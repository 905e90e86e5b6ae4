-- Charges rates that all have room and no line, without a lease. If it is sent twice it charges
-- twice, which admits fewer calls and never more.
-- in:  needs, look (take nothing), token (the caller wants a fencing token)
-- out: the token or 1, or nil where the caller must join the line
local Script = ...
local Records = require('base.records')
local Commit = require('core.commit')
local Limit = require('core.limit')
local Rate = require('core.rate')

function Script.run(tx, input)
  local limits = {}
  for i, need in ipairs(input.needs) do
    local limit = Limit.find(tx, need.id) and Limit.declare(tx, need) or Limit.blank(need)
    if limit.waiting or limit.urgent then return nil end
    if Limit.delay(tx, limit, limit.promised, need.cost or 1) > 0 then return nil end
    limits[i] = limit
  end
  if input.look then return 1 end

  local token = input.token and tx:next_number()
  for i, need in ipairs(input.needs) do
    Records.put(tx, 'limit:', limits[i]).overtaken = limits[i].reservations and true
    Rate.charge(tx, limits[i], need.cost or 1)
  end
  -- A full store refuses a script's first write or none. Then `hold` decides who is served.
  return pcall(Commit.save, tx) and (token or 1) or nil
end
