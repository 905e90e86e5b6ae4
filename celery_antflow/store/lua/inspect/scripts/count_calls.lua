-- Counts the calls without reading them, so that a listing can start anywhere. Changes nothing.
-- in:  skip: how many of the calls in limits' lines the listing leaves out
-- out: ready: by route, the length of its list of ready calls
--      lines: how many lines there are
--      first, skipped: the rank in `line-lengths` at which to start, and the calls before it
--      others: how many calls are neither owned, nor in a line, nor in such a list
local Script = ...
local Records = require('base.records')

function Script.run(tx, input)
  local reply, others = {ready = {}, first = 0, skipped = 0}, tx:run('HLEN', 'calls')
  local queues = tx:run('HKEYS', 'queues')
  Records.prefetch(tx, 'queues', queues)
  for _, id in ipairs(queues) do
    for route in pairs((Records.find(tx, 'queues', id) or {ready = {}}).ready) do
      reply.ready[route] = tx:run('ZCARD', 'ready:' .. route)
      others = others - reply.ready[route]
    end
  end
  for _, id in ipairs(tx:run('ZRANGE', 'leases', 0, -1)) do
    others = others - tx:run('ZCARD', 'lease:' .. id .. ':calls')
  end

  -- One step for each distinct length: a million calls make at most 1,414 of those.
  local lines, in_lines = 0, 0
  while true do
    local score = tx:run('ZRANGE', 'line-lengths', lines, lines, 'WITHSCORES')[2]
    if not score then break end
    local length, count = -tonumber(score), tx:run('ZCOUNT', 'line-lengths', score, score)
    if input.skip >= in_lines then
      local passed = math.min(count, math.floor((input.skip - in_lines) / length))
      reply.first, reply.skipped = lines + passed, in_lines + passed * length
    end
    lines, in_lines = lines + count, in_lines + count * length
  end
  reply.lines, reply.others = lines, others - in_lines
  return cjson.encode(reply)
end
