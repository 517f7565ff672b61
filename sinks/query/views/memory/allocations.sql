-- One row per allocation. It ends at the next free of its address in its process or, if that free
-- was never recorded, when the address is allocated again. A pool's arrays lie inside the driver's
-- allocations, so add up the rows of one `allocator` only.
CREATE VIEW allocations AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- The allocation's name: `cupy` for an array of CuPy's pool, and for the driver's its kind of
    -- memory, such as `Device` or `Pinned`.
    name,
    -- The ranges that were open when it was made.
    path,
    step,
    address,
    -- Its size.
    bytes,
    -- When it was made.
    allocated_ns,
    -- When it was freed; NULL while it is live, if its process ended without freeing it, or if an
    -- old trace gave no address.
    freed_ns,
    allocator
FROM (
    SELECT
        * REPLACE (_hex(address) AS address),
        start_ns AS allocated_ns,
        -- A process numbers its events in order, across threads, whatever its wall clock does. The
        -- driver's are reported late, in any order.
        lead(CASE WHEN address IS NOT NULL THEN start_ns END) OVER (
            PARTITION BY process, allocator, address
            ORDER BY CASE WHEN allocator IS NOT NULL THEN start_ns END, span_id
        ) AS freed_ns
    FROM _spans
    WHERE kind IN ('alloc', 'free')
)
WHERE kind = 'alloc';
