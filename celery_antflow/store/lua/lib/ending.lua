-- How calls end. One that will never run loses its permits at once, then waits in `endings`
-- until a worker has reported its `fate` to Celery, so that results and chords do not hang.

local ENDINGS = PREFIX .. 'endings'

function Call.await_ending(call)
  call.state = 'ending'
  Call.touch(call)
  command('ZADD', ENDINGS, now, call.id)
  Lease.wake_any(call.route)
end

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
  Call.await_ending(call)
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
    Call.revoke(Call.find(id), fate)
    after = id
  end
end

-- Drops the waiters of a limit that arrived up to the rank `last`.
function Call.purge(limit_id, last, after)
  while true do
    local member = Line.member_after(PREFIX .. 'line:' .. limit_id, after)
    if not member then return end
    if not Store.spend() then return Timer.resume('purge', encode({limit_id, last, after})) end
    local call = Line.call_of(member)
    if tonumber(call.rank) <= tonumber(last) then Call.drop(call, 'purged')
    else after = member end
  end
end

-- The call's worker is gone, or has given up on it.
function Call.orphan(call, may_run_again)
  if call.hold then return Call.remove(call) end
  if call.fate then
    Call.detach(call)
    return Call.await_ending(call)
  end
  if call.item and Item.has_finished(call) then return Call.leave(call, {how = 'done'}) end
  -- A call that still has its seat never reached the worker.
  if call.seat then return Call.requeue(call) end
  if not (call.late or may_run_again) then return Call.drop(call, 'lost') end
  call.again = true
  Call.requeue(call)
end

-- A worker's report. `leave.how` is done, snooze, requeue, lost or plan.
function Call.leave(call, leave)
  if leave.how == 'done' then
    -- Even if the call was taken back meanwhile: it has run, and has not started elsewhere.
    if call.item and not call.fate then Item.on_end(call, nil, leave.error) end
    return Call.remove(call)
  end
  if not call.lease or call.seat then return end
  if call.fate then
    Call.detach(call)
    add(call, 'snoozes', 1)
    return Timer.set(call, 'wake', leave.delay or 0)
  end
  if leave.how == 'plan' then return Call.plan(call, leave.plan) end
  if leave.how == 'snooze' then return Call.snooze(call, leave.delay) end
  Call.orphan(call, leave.how == 'requeue')
end

-- Whoever takes the first of them does this again.
function Call.announce_endings()
  local first = command('ZRANGE', ENDINGS, 0, 0)[1]
  if first then Lease.wake_any(Call.find(first).route) end
end

-- Hands the lease dropped calls to report: its own routes', and those of routes with no worker.
function Call.claim_endings(lease)
  local claimed, is_mine = {}, {}
  for _, route in ipairs(lease.routes) do is_mine[route] = true end
  local ids = command('ZRANGE', ENDINGS, 0, 31)
  for _, id in ipairs(ids) do
    local call = Call.find(id)
    if is_mine[call.route] or not Lease.is_staffed(call.route) then
      command('ZREM', ENDINGS, id)
      call.token = Store.next_number()
      Lease.own(lease, call)
      claimed[#claimed + 1] = call
    end
  end
  -- Workers that were woken for endings further back could not see them.
  if #claimed > 0 then Call.announce_endings() end
  return claimed
end
