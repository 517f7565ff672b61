-- One row per process, device and range: what the host was doing while the GPU was idle and its
-- next work had not been launched. Each moment goes to the innermost range of the thread that then
-- launched the work or, if that was in none, of the main thread.
CREATE MACRO gpu_late_ranges_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT labels.*, ranges.* EXCLUDE (process)
FROM (
    SELECT
        process, device,
        host_path AS path,
        _total(host_ns) AS late_ns,
        count(*) AS gap_count,
        max(host_ns) AS longest_ns
    FROM _gap_parts(service, version, host, rank, since_ns, until_ns)
    WHERE host_ns > 0
    GROUP BY process, device, host_path
) AS ranges
JOIN _labels(service, version, rank) AS labels USING (process);

CREATE VIEW gpu_late_ranges AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- The range's path. Empty for time in no range, and NULL if the launch's thread is not known.
    path,
    -- Its share of `gpu_timeline.idle_late_ns`, to which the rows add up.
    late_ns,
    -- How many gaps it has a share of.
    gap_count,
    -- Its largest share of one gap.
    longest_ns
FROM gpu_late_ranges_where();
