-- The whole state machine. A script changes records in memory, then calls `Store.finish`.
--! include limit

local Store, Permits, Line, Urgent, Ready, Stall = {}, {}, {}, {}, {}, {}
local Call, Lease, Timer, Stats, Item = {}, {}, {}, {}, {}

--! include store
--! include permits
--! include line
--! include urgent
--! include ready
--! include stall
--! include call
--! include ending
--! include plan
--! include lease
--! include timer
--! include stats
--! include item
