-- Rollups with no path, from the coarsest tiers that these times allow: whole hours, then whole
-- minutes, then the windows of the first and the last minute. They reach back to the start of the
-- first hour, so choose among them by `window_ns` as among `_rollups`. Without `by_hour`, they are minutes.
CREATE MACRO _node_rollups(since_ns, until_ns, by_hour := true) AS TABLE
FROM _node_hours
WHERE by_hour
  AND window_ns >= _first_whole(since_ns, getvariable('_coarse_window_ns'))
  AND window_ns < _past_whole(until_ns, getvariable('_coarse_window_ns'))
UNION ALL
FROM _node_minutes
WHERE (NOT by_hour OR coalesce(since_ns, until_ns) IS NOT NULL)
  AND window_ns >= _rounded_down(greatest(since_ns, 0), getvariable('_coarse_window_ns'))
  AND _in_uncut_minute(window_ns, since_ns, until_ns)
  AND (NOT by_hour OR window_ns < _first_whole(since_ns, getvariable('_coarse_window_ns'))
       OR window_ns >= _past_whole(until_ns, getvariable('_coarse_window_ns')))
UNION ALL
FROM _rollups WHERE _in_cut_minute(window_ns, since_ns, until_ns);
