-- A call that entered `unplanned` lacks its task's own limits, until a worker that has claimed it
-- sends them: needs, per_worker, conflict, timeout, timeout_fate, late and perhaps a narrower route.

function Call.plan(call, plan)
  call.unplanned, call.token = nil, nil
  call.per_worker, call.conflict, call.timeout_fate = plan.per_worker, plan.conflict, plan.timeout_fate
  call.fair = plan.fair
  -- It has not had a turn under its own key yet.
  if call.fair then call.rank = Store.next_number() end
  call.route, call.acks_late = plan.route or call.route, plan.acks_late or nil
  for _, need in ipairs(call.per_worker or NONE) do need.cost = need.cost or 1 end
  for _, need in ipairs(plan.needs) do
    need.cost = need.cost or 1
    call.needs[#call.needs + 1] = need
    local limit = Limit.of(need)
    if Limit.declare(limit, need) then Line.unsettle(limit) end
  end
  if call.item and plan.timeout_fate == 'timed_out' then call.item.timeout = plan.timeout end
  Call.requeue(call)
  if plan.timeout and not call.fate then Timer.set(call, 'give_up', plan.timeout) end
end

-- The worker has found that the call must also wait for these needs, on whichever worker runs it.
function Call.add_per_worker(call, needs)
  local known = {}
  -- It takes a turn in its new lane, and does not go to the front of it.
  if call.fair then call.rank = Store.next_number() end
  call.per_worker = call.per_worker or {}
  for _, need in ipairs(call.per_worker) do known[need.id] = true end
  for _, need in ipairs(needs) do
    need.cost = need.cost or 1
    if not known[need.id] then table.insert(call.per_worker, need) end
  end
end
