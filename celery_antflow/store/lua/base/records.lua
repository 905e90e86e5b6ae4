-- JSON records. A script reads each at most once, changes it in memory, and writes it at its end.
-- A `kind` that ends with a colon has a key for each record. Any other kind is a hash.
local Records = ...

local decode, encode = cjson.decode, cjson.encode
local PAGE = 500

local function shelf_of(tx, kind)
  local shelf = tx.records[kind]
  if not shelf then
    shelf = {found = {}, stored = {}, changed = {}, is_hash = kind:sub(-1) ~= ':'}
    tx.records[kind] = shelf
  end
  return shelf
end

-- A record that cannot be read counts as missing.
local function take_in(tx, kind, shelf, id, stored)
  shelf.found[id] = false
  if not stored then return nil end
  shelf.stored[id] = stored
  local is_json, record = pcall(decode, stored)
  if not is_json or type(record) ~= 'table' then
    shelf.changed[id] = true
    return tx:report('record ' .. kind .. ' ' .. id)
  end
  record.id, shelf.found[id] = id, record
  return record
end

-- The second value is true the first time that the script asks for this record.
function Records.find(tx, kind, id)
  local shelf = tx.records[kind] or shelf_of(tx, kind)
  local record = shelf.found[id]
  if record ~= nil then return record or nil end
  local stored
  if shelf.is_hash then stored = tx:run('HGET', kind, id)
  else stored = tx:run('GET', kind .. id) end
  return take_in(tx, kind, shelf, id, stored), true
end

-- Reads several records of a hash with one command.
function Records.prefetch(tx, kind, ids)
  local shelf = shelf_of(tx, kind)
  for first = 1, #ids, PAGE do
    local last = math.min(first + PAGE - 1, #ids)
    local found = tx:run('HMGET', kind, unpack(ids, first, last))
    for i = first, last do
      local id = ids[i]
      if shelf.found[id] == nil then take_in(tx, kind, shelf, id, found[i - first + 1]) end
    end
  end
end

function Records.touch(tx, kind, id) tx.records[kind].changed[id] = true end

function Records.put(tx, kind, record)
  local shelf = tx.records[kind] or shelf_of(tx, kind)
  local id = record.id
  -- Nothing is known of an id that was not read, so it may have to be deleted.
  if shelf.found[id] == nil then shelf.stored[id] = '' end
  shelf.found[id], shelf.changed[id] = record, true
  return record
end

function Records.delete(tx, kind, id)
  local shelf = tx.records[kind] or shelf_of(tx, kind)
  if shelf.found[id] == nil then shelf.stored[id] = '' end
  shelf.found[id], shelf.changed[id] = false, true
end

-- Calls `visit` with each record of this kind that the script has changed and not deleted.
function Records.each_changed(tx, kind, visit)
  local shelf = tx.records[kind]
  if not shelf then return end
  for id in pairs(shelf.changed) do
    if shelf.found[id] then visit(tx, shelf.found[id]) end
  end
end

local function save_shelf(tx, kind, shelf, strings)
  local is_hash, found, stored = shelf.is_hash, shelf.found, shelf.stored
  local written, deleted = is_hash and {} or strings, nil
  for id in pairs(shelf.changed) do
    local record = found[id]
    if record then
      record.id = nil
      local text = encode(record)
      record.id = id
      if text ~= stored[id] then
        local count = #written
        written[count + 1], written[count + 2] = is_hash and id or tx.prefix .. kind .. id, text
      end
    elseif stored[id] and is_hash then
      deleted = deleted or {}
      deleted[#deleted + 1] = id
    elseif stored[id] then
      tx:run('DEL', kind .. id)
    end
  end
  if deleted then tx:run_all('HDEL', kind, deleted) end
  if is_hash and written[1] then tx:run_all('HSET', kind, written) end
end

-- `strings` has further whole keys and their values, which go out in the same command.
function Records.save_all(tx, strings)
  for kind, shelf in pairs(tx.records) do
    if next(shelf.changed) then save_shelf(tx, kind, shelf, strings) end
  end
  for first = 1, #strings, 2 * PAGE do
    redis.call('MSET', unpack(strings, first, math.min(first + 2 * PAGE - 1, #strings)))
  end
end
