-- Whether a range is a collective or a wait for one.
CREATE MACRO _depends_on_other_ranks(name) AS
    _names_a_collective(name) OR name = 'rank_wait' OR starts_with(name, 'gloo:');

-- The evidence for a change, from the rows of _diff_measures(): 0 for noise, 1 if weak, 2 if clear.
CREATE MACRO _diff_speed_grades(measure_rows) AS TABLE
SELECT
    measures.*,
    _is_gpu_work(kind) AS on_gpu,
    least(a_count, b_count) AS fewer_count,
    -- A busy host slows many calls but not the fastest, where a change in the code does.
    -- A collective is mostly waiting, so there it slows them all.
    CASE WHEN on_gpu OR shift >= doubled_shift THEN 2 WHEN _depends_on_other_ranks(name) THEN 1
         WHEN p10_ratio >= 1 + shift / 2 THEN 2 ELSE 1 END AS at_best,
    NOT on_gpu AND NOT _depends_on_other_ranks(name) AND fewer_count >= many_calls
        AND least(p10_ratio, min_ratio) >= floor_ratio AND is_past_p10 AS floor_moved,
    CASE
        WHEN shift IS NULL OR moved_ns = 0 THEN 0
        WHEN fewer_count < enough_calls
        THEN if(fewer_count >= fewest_calls AND shift >= doubled_shift AND is_apart, 2, 0)
        WHEN NOT on_gpu AND shift < minor_shift AND moved_ns * a_count < largest_ns::DOUBLE * minor_share THEN 0
        WHEN shift < if(on_gpu, gpu_shift, host_shift) THEN if(floor_moved, 1, 0)
        WHEN floor_moved THEN at_best
        WHEN lead >= if(on_gpu, gpu_lead, host_lead)
         AND lead * sqrt(12.0 * a_count * b_count / (a_count + b_count + 1)) >= lead_score THEN at_best
        WHEN (on_gpu OR shift >= tail_shift) AND moved_ns >= tail_score * error_ns THEN at_best
        WHEN on_gpu AND fewer_count >= many_calls AND shift >= weak_gpu_shift THEN 1
        -- However long they are, k stalls move the mean by only sqrt(k) standard errors.
        WHEN shift >= tail_shift AND (on_gpu OR NOT _depends_on_other_ranks(name))
         AND moved_ns >= if(max_ratio >= long_stall_ratio, long_stall_score, stall_score) * error_ns THEN 1
        ELSE 0
    END AS speed_grade
FROM query_table(measure_rows) AS measures CROSS JOIN _diff_thresholds;

CREATE MACRO _diff_calls_grades(measure_rows) AS TABLE
SELECT
    measures.*,
    CASE
        WHEN least(a_count, b_count) = 0
        THEN if(a_count + b_count >= enough_calls AND call_score >= new_score AND lost_share < new_lost_share, 2, 1)
        WHEN call_shift < calls_share + edge_share OR greatest(a_count, b_count) < enough_calls
          OR is_set_up OR call_shift * greatest(a_count, b_count) < calls_changed THEN 0
        WHEN call_shift < calls_share + edge_share + lost_share THEN 1
        WHEN call_score >= calls_score OR (basis = 'step' AND a_calls % 1 = 0 AND b_calls % 1 = 0) THEN 2
        ELSE 1
    END AS calls_grade
FROM query_table(measure_rows) AS measures CROSS JOIN _diff_thresholds;
