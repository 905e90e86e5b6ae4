-- The frame of a script: its allowance of work, the sequence, and writing back.

-- Whatever is left when the steps run out goes on from a timer, on any worker.
local steps_left = 48

function Store.spend()
  steps_left = steps_left - 1
  return steps_left >= 0
end

function Store.is_spent() return steps_left <= 0 end

-- Arrival ranks and fencing tokens. They follow the clock, so they outgrow a wiped store's.
function Store.next_number()
  meta.sequence = digits(math.max((tonumber(meta.sequence) or 0) + 1, math.floor(now * 1000)))
  return meta.sequence
end

-- Redis's complaint, if it is out of memory. Must come before any write.
function Store.refusal()
  local reply = redis.pcall('SET', META, encode(meta))
  return type(reply) == 'table' and reply.err or nil
end

-- Past `maxmemory`, Redis lets a script go on once it has written. Renewals and releases must
-- go on, since they are what empties the store.
function Store.write_even_if_full() command('DEL', PREFIX .. 'nothing') end

function Store.settle()
  repeat Line.settle_all() until not Urgent.serve_all()
end

-- `lease` is the caller's, if it has one. Returns in how many ms it should run the timers.
function Store.finish(lease)
  Store.settle()
  Ready.wake_listeners()
  Call.save_all()
  Limit.save_all()
  local due = Timer.appoint(lease)
  Lease.save_all()
  Stats.save_all()
  if lease or command('EXISTS', PREFIX .. 'leases', PREFIX .. 'calls') > 0 then
    local encoded = encode(meta)
    if encoded ~= stored_meta then command('SET', META, encoded) end
  else
    command('DEL', META)
  end
  return due
end
