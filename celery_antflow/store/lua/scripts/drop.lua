-- Drops calls for an operator. What does not fit in this script goes on from a timer.
-- in:  tag or tags (revoke the calls that have one), or line (purge that limit's present waiters)
-- out: {states} in which the first calls with `tag` were, or {waiting}: the line's length before
local Script = ...
local Index = require('base.index')
local Util = require('base.util')
local Call = require('core.call')
local Commit = require('core.commit')
local Leaving = require('core.leaving')

function Script.run(tx, input)
  tx:write_even_if_full()
  local reply = {}
  if input.tag then
    reply.states = {}
    for i, call in ipairs(Call.tagged(tx, input.tag, 32)) do
      reply.states[i] = Call.shown_state(call)
    end
    Leaving.revoke_tagged(tx, input.tag, 'revoked')
  elseif input.line then
    reply.waiting = Index.run(tx, 'ZCARD', 'line:' .. input.line)
    Leaving.purge(tx, input.line, tx:next_number())
  end
  for _, tag in ipairs(input.tags or Util.NONE) do Leaving.revoke_tagged(tx, tag, 'revoked') end
  Commit.run(tx)
  return cjson.encode(reply)
end
