-- Sorted sets whose members all have the score 0, and so are in the order of their text.
--
-- Changes wait in memory until the script ends or reads a range. A member that is added and removed
-- again by one script never reaches Redis. That is how a call that can start at once starts
-- directly, though it passes through the same states as any other.
local Index = ...

local PAGE = 4
local ADDED, REMOVED, RESTORED = 1, 2, 3

local function open(tx, key)
  local index = {pending = {}, front = nil, is_whole = nil}
  tx.indexes[key] = index
  return index
end

-- `index.front` has the first few members, and all of them if `index.is_whole`.
local function insert_in_front(index, member)
  local front = index.front
  local place = #front + 1
  while place > 1 and member < front[place - 1] do place = place - 1 end
  if place <= #front or index.is_whole then table.insert(front, place, member) end
end

-- The member must not be there yet.
function Index.add(tx, key, member)
  local index = tx.indexes[key] or open(tx, key)
  index.pending[member] = index.pending[member] and RESTORED or ADDED
  if index.front then insert_in_front(index, member) end
end

function Index.remove(tx, key, member)
  local index = tx.indexes[key] or open(tx, key)
  index.pending[member] = index.pending[member] ~= ADDED and REMOVED or nil
  local front = index.front
  if not front then return end
  for place = 1, #front do
    if front[place] == member then return table.remove(front, place) end
  end
end

local function flush(tx, key, index)
  local added, removed
  for member, change in pairs(index.pending) do
    if change == REMOVED then
      if removed then removed[#removed + 1] = member else removed = {member} end
    elseif added then
      local count = #added
      added[count + 1], added[count + 2] = '0', member
    else
      added = {'0', member}
    end
  end
  if added then tx:run_all('ZADD', key, added) end
  if removed then tx:run_all('ZREM', key, removed) end
end

function Index.flush(tx, key)
  local index = tx.indexes[key]
  if not (index and next(index.pending)) then return end
  flush(tx, key, index)
  index.pending = {}
end

-- For the end of a script.
function Index.flush_all(tx)
  for key, index in pairs(tx.indexes) do flush(tx, key, index) end
end

-- Runs a command that must see this script's changes.
function Index.run(tx, verb, key, ...)
  Index.flush(tx, key)
  return tx:run(verb, key, ...)
end

function Index.delete(tx, key)
  tx.indexes[key] = nil
  tx:run('UNLINK', key)
end

local function read_front(tx, key, index, stored)
  stored = stored or tx:run('ZRANGE', key, '0', PAGE - 1)
  local front, pending = {}, index.pending
  for _, member in ipairs(stored) do
    if not pending[member] then front[#front + 1] = member end
  end
  index.front, index.is_whole = front, #stored < PAGE
  for member, change in pairs(pending) do
    if change ~= REMOVED then insert_in_front(index, member) end
  end
end

-- For a caller that knows that Redis has no member yet. It spares `Index.head` a read.
function Index.assume_empty(tx, key)
  local index = tx.indexes[key] or open(tx, key)
  if not index.front then read_front(tx, key, index, {}) end
end

function Index.head(tx, key)
  local index = tx.indexes[key] or open(tx, key)
  if not index.front then read_front(tx, key, index) end
  if not (index.front[1] or index.is_whole) then
    Index.flush(tx, key)
    read_front(tx, key, index)
  end
  return index.front[1]
end

-- Up to `count` members that begin with `prefix`, past the member `after`.
function Index.range(tx, key, prefix, count, after)
  local from = after and '(' .. after or '[' .. prefix
  return Index.run(tx, 'ZRANGEBYLEX', key, from, '(' .. prefix .. '\255', 'LIMIT', 0, count)
end

function Index.first(tx, key, prefix, after) return Index.range(tx, key, prefix, 1, after)[1] end

function Index.last(tx, key, prefix)
  local top = '(' .. prefix .. '\255'
  return Index.run(tx, 'ZREVRANGEBYLEX', key, top, '[' .. prefix, 'LIMIT', 0, 1)[1]
end
