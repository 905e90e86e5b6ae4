-- Remembers each delivery of which a copy may still arrive: from the broker again, or after a lost
-- reply. The memory lasts for `call.copy_window` ms after the call has ended, unless whoever
-- entered the call confirms that no copy will come.
--
-- Where there was one copy there may be another, whatever is confirmed. Such a call has a second
-- member, which a confirmation does not remove.
local Tombstones = ...

local KEY, COPIED, PAGE = 'tombstones', '+', 500

local function pending(tx)
  tx.tombstones = tx.tombstones or {added = {}, ended = {}}
  return tx.tombstones
end

function Tombstones.add(tx, call)
  local added = pending(tx).added
  added[call.id] = '+inf'
  if call.copied then added[COPIED .. call.id] = '+inf' end
end

function Tombstones.start_clock(tx, call)
  local changes, ends = pending(tx), math.ceil(tx.now + call.copy_window)
  for _, member in ipairs({call.id, call.copied and COPIED .. call.id or nil}) do
    if changes.added[member] then changes.added[member] = ends else changes.ended[member] = ends end
  end
end

-- Returns the set of those of the calls' ids that have a tombstone.
function Tombstones.among(tx, calls)
  local found = {}
  for first = 1, #calls, PAGE do
    local members = {}
    for i = first, math.min(first + PAGE - 1, #calls) do
      local count = #members
      members[count + 1], members[count + 2] = calls[i].id, COPIED .. calls[i].id
    end
    local scores = tx:run('ZMSCORE', KEY, unpack(members))
    for i = 1, #members, 2 do
      if scores[i] or scores[i + 1] then found[members[i]] = true end
    end
  end
  return found
end

function Tombstones.note_copy(tx, copy, is_original_alive)
  local ends = is_original_alive and '+inf' or math.ceil(tx.now + copy.copy_window)
  pending(tx).added[COPIED .. copy.id] = ends
end

function Tombstones.confirm(tx, ids) tx:run_all('ZREM', KEY, ids) end

local function with_scores(scores, list)
  for member, score in pairs(scores) do
    local count = #list
    list[count + 1], list[count + 2] = score, member
  end
  return list
end

function Tombstones.save_all(tx)
  tx:run_all('ZADD', KEY, with_scores(tx.tombstones.added, {}))
  local ended = with_scores(tx.tombstones.ended, {})
  for first = 1, #ended, 2 * PAGE do
    tx:run('ZADD', KEY, 'XX', unpack(ended, first, math.min(first + 2 * PAGE - 1, #ended)))
  end
end

-- Returns how many it has removed, which is at most `count`.
function Tombstones.sweep(tx, count)
  local members = tx:run('ZRANGEBYSCORE', KEY, '-inf', tx.now, 'LIMIT', 0, count)
  tx:run_all('ZREM', KEY, members)
  return #members
end
