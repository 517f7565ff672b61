-- One row per allocation. It ends at the next free of its address in its process or, if that free
-- was never recorded, when the address is allocated again.
CREATE VIEW allocations AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- The allocation's name.
    name,
    -- The ranges that were open when it was made.
    path,
    step,
    address,
    -- Its size.
    bytes,
    -- When it was made.
    allocated_ns,
    -- When it was freed; NULL while it is live, or if its process ended without freeing it.
    freed_ns
FROM (
    SELECT
        * REPLACE (_hex(address) AS address),
        start_ns AS allocated_ns,
        -- A process numbers its events in order, across threads, whatever its wall clock does.
        lead(start_ns) OVER (PARTITION BY process, address ORDER BY span_id) AS freed_ns
    FROM _spans
    WHERE kind IN ('alloc', 'free')
)
WHERE kind = 'alloc';
