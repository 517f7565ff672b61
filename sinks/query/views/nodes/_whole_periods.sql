-- Which minutes and hours lie wholly in a stretch of time, and so can be read from a tier.
CREATE MACRO _rounded_down(at_ns, length_ns) AS at_ns::BIGINT - at_ns::BIGINT % length_ns;

CREATE MACRO _first_whole(since_ns, length_ns) AS coalesce(
    TRY_CAST((greatest(since_ns, 0)::HUGEINT + length_ns - 1) // length_ns * length_ns AS BIGINT),
    getvariable('_too_large')
);

CREATE MACRO _past_whole(until_ns, length_ns) AS coalesce(_rounded_down(until_ns, length_ns), getvariable('_too_large'));

-- In a minute that the stretch cuts, and before its end.
CREATE MACRO _in_cut_minute(at_ns, since_ns, until_ns) AS
    coalesce(since_ns, until_ns) IS NOT NULL
    AND at_ns >= _rounded_down(greatest(since_ns, 0), getvariable('_minute_ns'))
    AND at_ns < coalesce(until_ns, getvariable('_too_large'))
    AND (at_ns < _first_whole(since_ns, getvariable('_minute_ns'))
         OR at_ns >= _past_whole(until_ns, getvariable('_minute_ns')));

-- In any other minute before its end.
CREATE MACRO _in_uncut_minute(at_ns, since_ns, until_ns) AS
    at_ns < _past_whole(until_ns, getvariable('_minute_ns'))
    AND (at_ns < _rounded_down(greatest(since_ns, 0), getvariable('_minute_ns'))
         OR at_ns >= _first_whole(since_ns, getvariable('_minute_ns')));
