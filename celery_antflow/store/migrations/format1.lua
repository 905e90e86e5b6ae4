-- Format 1, in which releases before 0.2 kept their data.
local Format1 = ...

-- Its `meta` expires while it is idle, and other keys can outlast that.
function Format1.is_present(tx)
  local keys = {}
  for i, name in ipairs({'calls', 'leases', 'overrides', 'buckets', 'runs', 'idle-runs'}) do
    keys[i] = tx.root .. '1:' .. name
  end
  return redis.call('EXISTS', unpack(keys)) > 0
end
