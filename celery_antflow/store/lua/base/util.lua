-- Small helpers that need no store.
local Util = ...

Util.NEVER = math.huge
-- Stands in for a missing list, without making a table each time. Never write to it.
Util.NONE = {}

-- A counter is left out of its record while it is zero.
function Util.add(record, field, amount)
  local total = (record[field] or 0) + amount
  record[field] = total > 1e-9 and total or nil
end

-- cjson keeps 14 digits, so longer numbers are kept as text. Their fixed width makes them sort.
function Util.digits(number) return string.format('%016d', number) end

-- `memory://` has no SHA-1. This stands in for it there, where no stranger chooses the text.
local function weak_hash(text)
  local hash = ''
  for _, modulus in ipairs({2147483647, 2147483629, 2147483587}) do
    local number = #text
    for i = 1, #text do number = (number * 1000003 + text:byte(i)) % modulus end
    hash = hash .. string.format('%08x', number)
  end
  return hash
end

-- A label of fixed width for any text, so that it can begin a member of an index.
function Util.label(text, width) return (redis.sha1hex or weak_hash)(text):sub(1, width or 8) end

function Util.copy(record) return cjson.decode(cjson.encode(record)) end
