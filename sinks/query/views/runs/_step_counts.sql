-- Counts the distinct steps of each `process` and `part`. The table `source` has those two columns
-- and `steps`, a list of runs of steps that may overlap those of other rows.
CREATE MACRO _step_counts(source) AS TABLE
SELECT process, part, sum(greatest(0, run.last - greatest(run.first - 1, reached))) AS step_count
FROM (
    SELECT *, max(run.last) OVER (
        PARTITION BY process, part ORDER BY run ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
    ) AS reached
    FROM (
        SELECT DISTINCT process, part, unnest(steps)::STRUCT(first HUGEINT, last HUGEINT) AS run
        FROM query_table(source)
    )
)
GROUP BY process, part;
