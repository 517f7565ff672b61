-- One row per service, version and path: the host time of a range or operator at that path, and
-- the GPU time of what it launched. `path_tree_where(service := ..., version := ..., host := ...,
-- rank := ..., since_ns := ..., until_ns := ...)` takes any of these filters, and goes by the windows
-- of `node_windows`.
CREATE MACRO path_tree_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH RECURSIVE own AS MATERIALIZED (
    SELECT
        {'service': r.service, 'version': r.version} AS tree,
        path,
        _total(if(kind = 'range', r.execution_count, NULL)) AS execution_count,
        _total(if(kind = 'range', r.total_time_ns, NULL)) AS total_time_ns,
        _total(if(kind = 'range', r.self_time_ns, NULL)) AS self_time_ns,
        sum(if(kind = 'range', 0, r.execution_count)) AS work,
        sum(if(kind = 'range', 0, r.total_time_ns)) AS work_ns,
        sum(if(_is_whole_graph(kind, r.name), r.total_time_ns, 0)) AS graph_ns
    FROM _rollups AS r
    WHERE (kind = 'range' OR _is_gpu_work(kind))
      AND _is(r.service, service) AND _is(r.version, version)
      AND _is(r.host, host) AND _is(r.rank, rank)
      AND _in_windows(window_ns, window_length_ns, since_ns, until_ns)
    GROUP BY tree, path
), paths AS (
    -- This adds the parents that have no rollup of their own.
    SELECT tree, path, nullif(_parent_path(path), '') AS parent_path FROM own
    UNION
    SELECT tree, parent_path, nullif(_parent_path(parent_path), '') FROM paths
    WHERE parent_path IS NOT NULL
), nodes AS MATERIALIZED (
    SELECT paths.*, own.* EXCLUDE (tree, path), row_number() OVER () AS id
    FROM paths LEFT JOIN own ON paths.tree = own.tree AND paths.path IS NOT DISTINCT FROM own.path
), links AS MATERIALIZED (
    SELECT child.id, parent.id AS parent_id
    FROM nodes AS child JOIN nodes AS parent
      ON child.tree = parent.tree AND child.parent_path = parent.path
), shares AS (
    -- GPU work is passed up to parents by id, as the paths of Python's stacks run to kilobytes.
    SELECT id, work, work_ns, graph_ns FROM nodes WHERE work > 0
    UNION ALL
    SELECT parent_id, sum(work), sum(work_ns), sum(graph_ns) FROM shares JOIN links USING (id)
    GROUP BY parent_id
), subtrees AS (
    SELECT id, _total(work) AS subtree_work, _total(work_ns) AS subtree_ns, _total(graph_ns) AS subtree_graph_ns
    FROM shares GROUP BY id
)
SELECT
    tree.service AS service,
    tree.version AS version,
    path,
    parent_path,
    coalesce(len(_path_parts(path)), 0) AS depth,
    _unescaped(_path_parts(path)[-1]) AS name,
    execution_count, total_time_ns, self_time_ns,
    CASE WHEN subtree_work > 0 THEN subtree_ns WHEN has_gpu THEN 0 END AS gpu_time_ns,
    CASE WHEN has_gpu THEN nullif(TRY_CAST(coalesce(work_ns, 0) AS BIGINT), getvariable('_too_large'))
    END AS gpu_self_time_ns,
    CASE WHEN has_gpu THEN coalesce(subtree_work, 0) END AS gpu_work_count,
    CASE WHEN subtree_work > 0 THEN subtree_graph_ns WHEN has_gpu THEN 0 END AS gpu_graph_time_ns
FROM nodes
LEFT JOIN subtrees USING (id)
JOIN (SELECT tree, sum(work) > 0 AS has_gpu FROM own GROUP BY tree) USING (tree);

CREATE VIEW path_tree AS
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
    gpu_work_count,
    -- The part of `gpu_time_ns` that is [whole graphs](reports.md#cuda-graphs), with their inner gaps.
    gpu_graph_time_ns
FROM path_tree_where();
