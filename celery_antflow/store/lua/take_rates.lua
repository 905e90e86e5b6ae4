-- Charges rates that all have room and no line, without a lease. Sent twice, it only errs on the
-- side of fewer calls.
-- in:  needs, look (take nothing)
-- out: a fencing token, or nil where the caller must join the line
--! include limit

for _, need in ipairs(input.needs) do
  local limit = Limit.of(need)
  if limit.waiting or limit.urgent then return nil end
  Limit.declare(limit, need)
  if Limit.delay(limit, 0, need.cost or 1) > 0 then return nil end
end
if not input.look then
  for _, need in ipairs(input.needs) do Limit.charge(Limit.of(need), need.cost or 1) end
  Limit.save_all()
end
return digits(math.floor(now * 1000))
