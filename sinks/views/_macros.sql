-- A total as BIGINT. One that does not fit (292 years, or 9 exabytes) is NULL, not wrapped.
CREATE MACRO _total(amount) AS nullif(TRY_CAST(sum(amount) AS BIGINT), getvariable('_too_large'));

CREATE MACRO _mean_ns(time_ns, executions) AS _total(time_ns) // _total(executions);

CREATE MACRO _score(time_ns, peak_bytes, executions) AS
    0.5::DOUBLE * (_total(time_ns) / 1e9) + 0.3::DOUBLE * (max(peak_bytes) / 1e6)
    + 0.2::DOUBLE * sum(executions);

-- The bucket that holds the execution of this rank. A bucket may occur more than once in the list.
CREATE MACRO _bucket_at(histogram, wanted) AS
    list_reduce(
        list_sort(histogram),
        lambda seen, next: CASE
            WHEN seen.count >= wanted THEN seen
            ELSE {'bucket': next.bucket, 'count': seen.count + next.count}
        END
    ).bucket;

-- The percentile by nearest rank: the middle of its bucket, kept within the known extremes.
CREATE MACRO _percentile_ns(histogram, executions, pct, min_ns, max_ns) AS
    greatest(min_ns, least(max_ns, TRY_CAST(
        pow(2, (_bucket_at(histogram, (executions * pct + 99) // 100) - 0.5)
               / getvariable('_buckets_per_doubling'))
        AS BIGINT
    )));

CREATE MACRO _hex(id) AS printf('%016x', id);

CREATE MACRO _sizes(text) AS TRY_CAST(string_split(text, ',') AS INTEGER[]);

CREATE MACRO _communicates(kernel) AS regexp_matches(
    kernel,
    '^(void )?[nr]ccl|^[^<(]*(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce)',
    'i'
);
