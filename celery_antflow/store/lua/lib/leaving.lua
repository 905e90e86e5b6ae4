-- The ways in which a call stops running or stops waiting.

-- Ends a call that has not started. It loses its permits at once, and `fate` says why.
-- `limit` is the one to blame, by default the one that it waits for.
function Call.drop(call, fate, limit)
  if call.fate then return end
  limit = limit or Call.blocker(call)
  call.fate, call.fate_limit = fate, limit and limit.id
  call.fate_size = limit and Limit.rule(limit).size
  if call.hold then
    local lease = Lease.find(call.lease)
    Call.remove(call)
    if lease then Lease.hand(lease, call) end
    return
  end
  Call.detach(call)
  Timer.cancel_all(call)
  if call.item then Item.on_end(call, fate) end
  Permits.release_all(call)
  Endings.add(call)
end

-- Drops a call that has not started. One that runs is dropped if it ever comes back.
function Call.revoke(call, fate)
  if call.hold then return end
  if call.state ~= 'running' then return Call.drop(call, fate) end
  call.revoked = fate
  Call.touch(call)
end

function Call.revoke_tagged(tag, fate, after)
  while true do
    local id = Call.tagged(tag, after, 1)[1]
    if not id then return end
    -- A task id is nearly always one call, and must not start while its revoke waits for a timer.
    if after and not Store.spend() then return Timer.resume('revoke', encode({tag, fate, after})) end
    Call.attempt(Call.find(id), Call.revoke, fate)
    after = id
  end
end

-- Drops the waiters of a limit that arrived up to the rank `last`.
function Call.purge(limit_id, last, after)
  while true do
    local member = Line.member_after(Line.key(limit_id), after)
    if not member then return end
    if not Store.spend() then return Timer.resume('purge', encode({limit_id, last, after})) end
    local call = Line.call_of(member)
    if call and call.line == limit_id and Line.arrival(call) <= tonumber(last) then
      Call.attempt(call, Call.drop, 'purged')
    else
      after = member
    end
  end
end

-- The call was cut short, or its worker is gone. If it is `acks_late` it goes back to the front,
-- and otherwise it fails. `is_counted`: the call itself may have been the cause.
function Call.orphan(call, is_counted)
  if call.hold then return Call.remove(call) end
  -- A call that still has its seat never reached the worker.
  if call.seat then return Call.requeue(call) end
  if is_counted then add(call, 'deliveries', 1) end
  if call.fate then
    Call.detach(call)
    return Endings.add(call)
  end
  if call.item and Item.has_finished(call) then return Call.leave(call, {how = 'done'}) end
  if not call.acks_late then return Call.drop(call, 'lost') end
  call.again = true
  Call.requeue(call)
end

-- A worker's report of a call that it had. `store/protocol.py` describes each `leave.how`.
function Call.leave(call, leave)
  local how = leave.how
  if how == 'done' then
    -- Even if the call was taken back meanwhile: it has run, and has not started elsewhere.
    if call.item and not call.fate then Item.on_end(call, nil, leave.error) end
    call.tags = leave.tags or call.tags
    return Call.remove(call)
  end
  if not call.lease or call.seat then return end
  if call.fate then
    Call.detach(call)
    add(call, 'snoozes', 1)
    return Timer.set(call, 'wake', leave.delay or 0)
  end
  if how == 'plan' then return Call.plan(call, leave.plan) end
  if how == 'snooze' then return Call.snooze(call, leave.delay) end
  if how == 'drop' then return Call.drop(call, leave.fate) end
  if how == 'lost' or how == 'stopped' then return Call.orphan(call, how == 'lost') end
  if call.item and Item.has_finished(call) then return Call.leave(call, {how = 'done'}) end
  if how == 'requeue' then
    if leave.per_worker then Call.add_per_worker(call, leave.per_worker) end
    return Call.requeue(call)
  end
  call.again = true
  if how == 'reject' then return Call.send_to_back(call) end
  add(call, 'deliveries', 1)
  if leave.delay then Call.sleep(call, leave.delay) else Call.requeue(call) end
end
