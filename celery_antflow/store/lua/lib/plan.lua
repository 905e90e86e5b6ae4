-- A call that entered `unplanned` lacks its task's own limits, until a worker that has claimed it
-- sends them: needs, per_worker, conflict, patience, impatient, late and perhaps a narrower route.

function Call.plan(call, plan)
  call.unplanned, call.token = nil, nil
  call.per_worker, call.conflict, call.impatient = plan.per_worker, plan.conflict, plan.impatient
  call.route, call.late = plan.route or call.route, plan.late or nil
  for _, need in ipairs(call.per_worker or {}) do need.cost = need.cost or 1 end
  for _, need in ipairs(plan.needs) do
    need.cost = need.cost or 1
    call.needs[#call.needs + 1] = need
    local limit = Limit.of(need)
    if Limit.declare(limit, need) then Line.unsettle(limit) end
  end
  if call.item and plan.impatient == 'timed_out' then call.item.patience = plan.patience end
  Call.requeue(call)
  if plan.patience and not call.fate then Timer.set(call, 'give_up', plan.patience) end
end
