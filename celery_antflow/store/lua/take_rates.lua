-- Charges rates that all have room and no line, without a lease. Sent twice, it only errs on the
-- side of fewer calls.
-- in:  needs, look (take nothing)
-- out: a fencing token, or nil where the caller must join the line
--! include prelude

local Limit = {}
--! include limit

for _, need in ipairs(input.needs) do
  local limit = Limit.of(need)
  if limit.waiting or limit.urgent then return nil end
  Limit.declare(limit, need)
  if Limit.delay(limit, 0, need.cost or 1) > 0 then return nil end
end
local token = next_number()
if not input.look then
  -- If the store is full, `hold` decides whether this caller is served.
  if not pcall(save_meta, meta.idle or not stored_meta) then return nil end
  for _, need in ipairs(input.needs) do Limit.charge(Limit.of(need), need.cost or 1) end
  Limit.save_all()
end
return token
