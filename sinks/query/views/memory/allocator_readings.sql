-- One row per process, device and second, from a framework's caching allocator.
CREATE VIEW allocator_readings AS
SELECT
    start_ns AS time_ns,
    service,
    version,
    host,
    rank,
    process,
    device,
    step,
    -- The framework: `torch`.
    attributes->>'allocator' AS allocator,
    -- The bytes in tensors.
    TRY_CAST(attributes->>'allocated_bytes' AS BIGINT) AS allocated_bytes,
    -- The bytes that it has taken from the driver.
    TRY_CAST(attributes->>'reserved_bytes' AS BIGINT) AS reserved_bytes,
    -- The most in tensors at once, since the program last reset that figure.
    TRY_CAST(attributes->>'peak_allocated_bytes' AS BIGINT) AS peak_allocated_bytes,
    -- How often it has had to empty its cache and try again.
    TRY_CAST(attributes->>'retries' AS BIGINT) AS retries,
    -- How often it has run out of memory.
    TRY_CAST(attributes->>'out_of_memory' AS BIGINT) AS out_of_memory
FROM _spans
WHERE kind = 'sample' AND name = 'gputrail.allocator';
