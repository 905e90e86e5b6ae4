-- Records an operator's say on a limit or a family, and lets its lines follow.
-- in:  name, and one of: size (with lasts, in ms, if it is to run out), reset, paused (a boolean)
-- out: {changed}
local Script = ...
local Commit = require('core.commit')
local Override = require('policies.override')

function Script.run(tx, input)
  tx:write_even_if_full()
  local old, new = Override.named(tx, input.name), Override.named(tx, input.name)
  if input.paused ~= nil then
    new.paused = input.paused or nil
  else
    new.size, new.expires = input.size, input.lasts and math.ceil(tx.now + input.lasts)
  end
  Override.set(tx, input.name, new)
  Commit.run(tx)
  return cjson.encode({
    changed = old.size ~= new.size or old.expires ~= new.expires or old.paused ~= new.paused,
  })
end
