-- The same as `hangs`, for the stalls after which steps resumed, and for the attempts of a job whose
-- ranks were then started again.
CREATE VIEW past_hangs AS
SELECT
    run, rank, role, reason, since_ns, duration_ns, collective, waits_for, location, stack, holds_gil,
    evidence, is_hang, has_ended, step, phase, episode, service, version, host, pid, process
FROM _hang_rows('_past_hangs');
