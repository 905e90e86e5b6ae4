-- One step of a search: the calls whose record or arguments may have some text. Changes nothing.
-- in:  clues (see `store/phrase.py`), failed (to look among the failed calls), and cursor or ids
-- out: {cursor, ids, unread}: the messages of `unread` are left for a step that takes them as `ids`
local Script = ...
local Util = require('base.util')

local NONE = Util.NONE
local STEP, MOST_BYTES = 300, 4 * 1024 * 1024
local BACKSLASH = 92

local function has_any(text, spellings)
  for _, spelling in ipairs(spellings) do
    if text:find(spelling, 1, true) then return true end
  end
  return false
end

local function has_every_clue(text, clues)
  text = text:lower()
  for _, spellings in ipairs(clues) do
    if not has_any(text, spellings) then return false end
  end
  return true
end

-- A header's text, still escaped. Decoding every head would take longer than all the rest.
local function header(message, name)
  local _, opening = message:find('"' .. name .. '":"', 1, true)
  if not opening then return '' end
  local closing = opening
  repeat
    closing = message:find('"', closing + 1, true)
  until not closing or message:byte(closing - 1) ~= BACKSLASH
  return message:sub(opening + 1, closing or opening)
end

-- The text must be in what a search covers, and not just in the name of a field or in the route.
local function record_may_match(stored, clues)
  if not has_every_clue(stored, clues) then return false end
  local is_json, call = pcall(cjson.decode, stored)
  if not is_json then return false end
  local fair, failure = call.fair or NONE, call.error or NONE
  local texts = {
    call.task_id or '', call.name or '', fair.key or '', failure.type or '', failure.message or '',
  }
  for _, needs in ipairs({call.needs or NONE, call.per_worker or NONE}) do
    for _, need in ipairs(needs) do table.insert(texts, need.id) end
  end
  return has_every_clue(table.concat(texts, '\n'), clues)
end

function Script.run(tx, input)
  local reply, unsure = {ids = {}, unread = {}}, input.ids or {}
  if input.cursor then
    local page = tx:run('HSCAN', input.failed and 'failed' or 'calls', input.cursor, 'COUNT', STEP)
    reply.cursor = tostring(page[1])
    for i = 1, #page[2], 2 do
      local is_found = record_may_match(page[2][i + 1], input.clues)
      table.insert(is_found and reply.ids or unsure, page[2][i])
    end
  end

  local bytes = 0
  for _, id in ipairs(unsure) do
    if bytes > MOST_BYTES then
      table.insert(reply.unread, id)
    else
      local message = tx:run('HGET', input.failed and 'failed-messages' or 'messages', id) or ''
      local arguments = header(message, 'argsrepr') .. header(message, 'kwargsrepr')
      if has_every_clue(arguments, input.clues) then table.insert(reply.ids, id) end
      bytes = bytes + #message
    end
  end
  return cjson.encode(reply)
end
