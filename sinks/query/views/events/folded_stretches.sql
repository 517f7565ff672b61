-- One row per interval in which `spans` lacks some of a process's executions: a run of steps or, for
-- executions that have no step, a time. What a trigger brought back in full is not lacking.
-- `folded_stretches_where(...)` takes the filters of `gpu_timeline_where`.
CREATE MACRO folded_stretches_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    labels.*,
    if(by_step, first, NULL) AS first_step, if(by_step, last, NULL) AS last_step,
    if(by_step, NULL, first) AS start_ns, if(by_step, NULL, last) AS end_ns
FROM _folded_intervals(service, version, host, rank, since_ns, until_ns)
JOIN _labels(service, version, rank) AS labels USING (process);

CREATE VIEW folded_stretches AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- The first of a run of steps that each have a folded execution. NULL for a time.
    first_step,
    -- The last of them.
    last_step,
    -- When the first execution with no step began. NULL for a run of steps.
    start_ns,
    -- When the last ended.
    end_ns
FROM folded_stretches_where();
