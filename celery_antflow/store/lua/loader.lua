-- Runs a script. `redis/lua.py` puts every other file into `SOURCES`, as a function that defines
-- it.
--
-- A file gets `require`, and as `...` the table to which it adds its functions. It is defined when
-- that table is first read. So files may require one another, and EVAL, which starts from nothing
-- at each call, defines only those that it uses. As Redis Functions they are defined once, so a
-- file keeps no state of its own: all state is in `tx`.
local SOURCES = ...
local modules = {}

local function require(name)
  modules[name] = modules[name] or setmetatable({}, {__index = function(module, field)
    SOURCES[name](require, setmetatable(module, nil))
    return module[field]
  end})
  return modules[name]
end

return function(name, keys, arguments, is_function)
  local script = require(name)
  local begin = require('base.transaction').begin
  local tx = begin(keys, arguments, script.reads_any_format, is_function)
  return script.run(tx, cjson.decode(arguments[2]))
end
