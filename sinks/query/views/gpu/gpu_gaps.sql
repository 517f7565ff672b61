-- One row per interval in which a process had nothing running on a device, with its causes.
-- The work that ended the gap is tied to its launch by correlation id. The gaps inside a
-- [whole graph](reports.md#cuda-graphs) are not seen.
CREATE MACRO _cut_at_segments(intervals, segments) AS TABLE
-- Cuts each interval of a thread's time wherever the thread's innermost range changes.
SELECT
    process_number, device, start_ns, thread, path_code,
    greatest(from_ns, at_ns) AS from_ns,
    least(to_ns, next_ns) AS to_ns
FROM (
    SELECT process_number, device, start_ns, s.thread, from_ns, to_ns, unnest(generate_series(min(segment), max(segment))) AS segment
    FROM (SELECT *, unnest([from_ns, to_ns - 1]) AS edge_ns FROM query_table(intervals)) AS s
    ASOF JOIN query_table(segments) AS t ON s.thread = t.thread AND s.edge_ns >= t.at_ns
    GROUP BY process_number, device, start_ns, s.thread, from_ns, to_ns
)
JOIN query_table(segments) USING (thread, segment);

CREATE MACRO _gap_parts(service, version, host, rank, since_ns, until_ns) AS TABLE
-- A row for each gap and each range that the host was in during its late part.
WITH gaps AS MATERIALIZED (
    SELECT
        process, process_number, device, step, correlation_id, thread_id, late_ns, waiting_ns, other_ns,
        from_ns - idle_ns AS start_ns,
        idle_ns AS duration_ns
    FROM _gpu_slices(service, version, host, rank, since_ns, until_ns)
    WHERE idle_ns > 0
), threads AS MATERIALIZED (
    -- These are the threads that launched late, and their processes' main threads.
    SELECT *, thread_id = pid AS is_main, row_number() OVER ()::INTEGER AS thread
    FROM (
        SELECT DISTINCT process, process_number, pid, unnest([thread_id, pid]) AS thread_id
        FROM (SELECT DISTINCT process, process_number, thread_id FROM gaps WHERE late_ns > 0)
        JOIN _processes USING (process)
    )
    WHERE thread_id IS NOT NULL
), ranges AS NOT MATERIALIZED (
    SELECT thread, path, start_ns, duration_ns
    FROM _spans JOIN threads USING (process, thread_id)
    WHERE kind = 'range' AND duration_ns > 0
      AND (since_ns IS NULL OR start_ns + duration_ns > since_ns)
      AND (until_ns IS NULL OR start_ns < until_ns)
), paths AS MATERIALIZED (
    -- Paths are numbered so that a range comes after those around it.
    SELECT path, _parent_path(path) AS parent, row_number() OVER (ORDER BY path)::INTEGER AS id
    FROM (SELECT DISTINCT path FROM ranges)
), edges AS (
    -- `path_code` is a path's id where its range begins, and minus that id where it ends.
    SELECT thread, unnest([start_ns, start_ns + duration_ns]) AS at_ns, unnest([id, -id]) AS path_code
    FROM ranges JOIN paths USING (path)
    UNION ALL
    SELECT thread, -1, 0 FROM threads
), segments AS MATERIALIZED (
    -- In a segment, a thread's innermost range stays the same. `path_code` is 0 outside any range.
    FROM (
        SELECT
            thread, at_ns,
            row_number() OVER so_far AS segment,
            lead(at_ns) OVER so_far AS next_ns,
            if(sum(sign(path_code)) OVER so_far > 0, path_code, 0) AS path_code
        FROM edges
        WINDOW so_far AS (PARTITION BY thread ORDER BY at_ns, path_code ROWS UNBOUNDED PRECEDING)
    )
    WHERE next_ns IS DISTINCT FROM at_ns
), late AS (
    SELECT process_number, device, start_ns, thread, start_ns AS from_ns, start_ns + late_ns AS to_ns
    FROM gaps JOIN threads USING (process_number, thread_id)
    WHERE late_ns > 0
), on_launcher AS MATERIALIZED (
    FROM _cut_at_segments('late', 'segments')
), unexplained AS (
    -- A thread that is in no range, such as autograd's, is most often waiting for the main one.
    SELECT process_number, device, start_ns, main.thread, from_ns, to_ns
    FROM on_launcher JOIN (FROM threads WHERE is_main) AS main USING (process_number)
    WHERE path_code = 0 AND on_launcher.thread != main.thread
), cut AS (
    FROM on_launcher
    WHERE path_code != 0 OR thread IN (SELECT thread FROM threads WHERE is_main)
       OR process_number NOT IN (SELECT process_number FROM threads WHERE is_main)
    UNION ALL BY NAME
    FROM _cut_at_segments('unexplained', 'segments')
), parts AS (
    SELECT
        process_number, device, start_ns,
        CASE sign(path_code) WHEN 1 THEN path WHEN -1 THEN parent ELSE '' END AS host_path,
        sum(to_ns - from_ns)::BIGINT AS host_ns
    FROM cut LEFT JOIN paths ON id = abs(path_code)
    GROUP BY ALL
)
SELECT gaps.*, host_path, coalesce(host_ns, late_ns) AS host_ns
FROM gaps LEFT JOIN parts USING (process_number, device, start_ns);

CREATE MACRO gpu_gaps_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT labels.*, gaps.* EXCLUDE (process)
FROM (
    SELECT
        process, device, step, start_ns, duration_ns,
        late_ns, waiting_ns, other_ns, correlation_id, thread_id,
        arg_max(host_path, (host_ns, host_path)) AS host_path
    FROM _gap_parts(service, version, host, rank, since_ns, until_ns)
    GROUP BY ALL
) AS gaps
JOIN _labels(service, version, rank) AS labels USING (process);

CREATE VIEW gpu_gaps AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- The step of the work that ended the gap.
    step,
    -- When the gap began.
    start_ns,
    -- Its length.
    duration_ns,
    -- Its first part, until the work was launched.
    late_ns,
    -- The rest, until the work started.
    waiting_ns,
    -- All of it, if the launch was not seen.
    other_ns,
    -- The correlation id of the work and of its launch call.
    correlation_id,
    -- The thread that made the call.
    thread_id,
    -- The range with the most of `late_ns`, as `gpu_late_ranges` shares it out. Empty for no range;
    -- NULL if the launch was not late.
    host_path
FROM gpu_gaps_where();
