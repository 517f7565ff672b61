-- One row per service, version and path: the host time of a range or operator at that place, and
-- the GPU time of what it launched. `path_tree_where(service := ..., version := ..., host := ...,
-- rank := ..., since_ns := ..., until_ns := ...)` takes any of these filters, and goes by 10-second
-- windows.
CREATE MACRO path_tree_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH own AS (
    SELECT
        {'service': r.service, 'version': r.version} AS tree,
        path,
        sum(execution_count) FILTER (kind = 'range') AS executions,
        sum(total_time_ns) FILTER (kind = 'range') AS host_ns,
        sum(self_time_ns) FILTER (kind = 'range') AS self_ns,
        coalesce(sum(execution_count) FILTER (kind != 'range'), 0) AS work,
        coalesce(sum(total_time_ns) FILTER (kind != 'range'), 0) AS work_ns,
        _path_parts(path) AS parts
    FROM _rollups AS r
    WHERE kind IN ('range', 'kernel', 'memcpy', 'memset')
      AND _is(r.service, service) AND _is(r.version, version)
      AND _is(r.host, host) AND _is(r.rank, rank)
      AND (since_ns IS NULL OR window_ns > since_ns - getvariable('_window_ns'))
      AND (until_ns IS NULL OR window_ns < until_ns)
    GROUP BY tree, path
), shares AS (
    -- A path counts at each level above it too, which also supplies the parents that have no row.
    SELECT
        * REPLACE (CASE WHEN depth = 0 THEN path ELSE array_to_string(parts[:depth], '/') END AS path),
        depth = coalesce(len(parts), 0) AS is_own
    FROM (SELECT *, unnest(coalesce(generate_series(1, len(parts)), [0])) AS depth FROM own)
), totals AS (
    SELECT
        tree, path, depth,
        _total(CASE WHEN is_own THEN executions END) AS execution_count,
        _total(CASE WHEN is_own THEN host_ns END) AS total_time_ns,
        _total(CASE WHEN is_own THEN self_ns END) AS self_time_ns,
        _total(work_ns * is_own::INTEGER) AS own_ns,
        _total(work_ns) AS subtree_ns,
        _total(work) AS subtree_work,
        max(subtree_work) OVER (PARTITION BY tree) > 0 AS has_gpu
    FROM shares
    GROUP BY tree, path, depth
)
SELECT
    tree.service AS service,
    tree.version AS version,
    path,
    CASE WHEN depth > 1 THEN _parent_path(path) END AS parent_path,
    depth,
    regexp_replace(_path_parts(path)[-1], '\\([/\\])', '\1', 'g') AS name,
    execution_count, total_time_ns, self_time_ns,
    CASE WHEN has_gpu THEN subtree_ns END AS gpu_time_ns,
    CASE WHEN has_gpu THEN own_ns END AS gpu_self_time_ns,
    CASE WHEN has_gpu THEN subtree_work END AS gpu_work_count
FROM totals;

CREATE VIEW path_tree WITH (defer_binding = true) AS
SELECT
    service,
    version,
    -- The range's path. GPU work launched outside any range has a row with an empty one, and work
    -- whose launch was not seen has a row with NULL.
    path,
    -- The path of the range around it; NULL at the top.
    parent_path,
    -- 1 at the top; 0 for the two rows that are no range.
    depth,
    -- The range's own name, unescaped.
    name,
    -- Times executed. This and the host times are NULL for a range known only from the paths inside
    -- it: one that has not ended, or that began outside the chosen time.
    execution_count,
    -- The host time of all executions.
    total_time_ns,
    -- The part of it in which no range inside it was running.
    self_time_ns,
    -- The sum of the times of the kernels, copies and memsets launched in it or below it. Work on
    -- several streams at once counts on each. NULL if the service and version have no GPU work.
    gpu_time_ns,
    -- The part of that launched by the range itself.
    gpu_self_time_ns,
    -- How many kernels, copies and memsets are in `gpu_time_ns`.
    gpu_work_count
FROM path_tree_where();
