-- Does the work of `release` and then of `hold` for many coroutines of one process.
-- in:  lease, open (as for beat), releases (ids), requests (each with call and once, as for hold)
-- out: held (for each release, whether the store still had it), due, lost,
--      answers (for each request: {grant}, {waiting}, {lost}, or {refused} by a full store)
local Script = ...
local Util = require('base.util')
local Admission = require('core.admission')
local Commit = require('core.commit')
local Holds = require('workers.holds')
local Lease = require('workers.lease')

-- Only a script's first write can find out that the store is full.
local function refused_requests(tx, requests, lease)
  local is_refused, is_full = {}, nil
  for i, request in ipairs(lease and requests or Util.NONE) do
    if not Holds.is_served_when_full(tx, request, lease) then
      if is_full == nil then is_full = tx:refusal() ~= nil end
      is_refused[i] = is_full
    end
  end
  return is_refused
end

function Script.run(tx, input)
  local lease = Lease.find(tx, input.lease)
  local is_refused = refused_requests(tx, input.requests, lease or input.open)
  tx:write_even_if_full()
  lease = lease or input.open and Lease.open(tx, input.open)

  local reply = {held = {}, answers = {}, lost = not lease or nil}
  for i, id in ipairs(input.releases) do reply.held[i] = Holds.release(tx, id) end
  Admission.settle(tx)
  for i, request in ipairs(input.requests) do
    if not lease then reply.answers[i] = {lost = true}
    elseif is_refused[i] then reply.answers[i] = {refused = true}
    else reply.answers[i] = Holds.ask(tx, request, lease) end
  end
  reply.due = Commit.run(tx, lease)

  -- Grants to this process's other waiters become one message, so that one read gets them all.
  local inbox = 'inbox:' .. input.lease
  if tx:run('LLEN', inbox) > 1 then
    tx:run('LPUSH', inbox, '[' .. table.concat(tx:run('LPOP', inbox, 64), ',') .. ']')
  end
  return cjson.encode(reply)
end
