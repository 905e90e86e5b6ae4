-- Takes in a call that a worker has received, or that a sender sends straight to the store.
--
-- The same delivery can come twice: from the broker again, or after a lost reply. So a call has
-- `copy_window`, the ms for which a copy may follow, and leaves a tombstone for that long when it ends.

local function tombstone_key(id) return PREFIX .. 'tombstone:' .. id end

-- Takes the call, and returns true, unless it is a copy of one that the store has or had.
function Intake.admit(call, message, is_from_sender)
  local original = Call.find(call.id)
  if original then
    -- Where there was one copy there may be another, so no confirmation can be trusted.
    original.copied, original.copy_window = true, call.copy_window
    Call.touch(original)
    return false
  end
  if command('SET', tombstone_key(call.id), 1, 'XX', 'KEEPTTL') then return false end
  if call.merge then Merge.admit(call, message, is_from_sender) else Call.enter(call, message) end
  return true
end

-- No copy of this delivery will come, so it needs no tombstone.
function Intake.confirm(id)
  local call = Call.find(id)
  if call and not call.copied then
    call.copy_window = nil
    Call.touch(call)
  elseif not call and command('GET', tombstone_key(id)) == '0' then
    command('DEL', tombstone_key(id))
  end
end

-- The tombstone's value says whether a copy has been seen.
function Intake.leave_tombstone(call)
  command('SET', tombstone_key(call.id), call.copied and 1 or 0, 'PX', math.ceil(call.copy_window))
end
