-- One row per process, step, phase and Python stack in which the stepping thread
-- [was sampled](steps.md#where-a-late-step-is): while the step was overdue, or in a survey of whole
-- steps. The step that is under way has rows too. They are kept as long as raw spans.
-- `step_stacks_where(...)` takes the arguments of `gpu_timeline_where`.
CREATE MACRO _frame_text(name, file, line) AS
    name || if(file = '', '', ' (' || file || if(line > 0, ':' || line, '') || ')');

-- Returns the installed package that a file is in, or ''.
CREATE MACRO _package_of(file) AS regexp_extract(file, '^.*/(?:site|dist)-packages/([^/]+)', 1);

-- The same, given the other folders that packages were installed in. A file that lies in such a
-- folder itself may be the program.
CREATE MACRO _package_among(file, folders) AS coalesce(
    nullif(_package_of(file), ''),
    list_max([
        regexp_extract(file[len(folder) + 1:], '^([^/]+)/', 1) FOR folder IN folders IF starts_with(file, folder)
    ]),
    ''
);

-- Whether a file is Python's, gputrail's, made by a compiler, or a script that pip wrote to start a
-- package.
CREATE MACRO _is_no_ones_code(file) AS
    file = '' OR regexp_matches(file, '/gputrail/producers/|/torchinductor_[^/]*/|/bin/[^/.]+$')
    OR file LIKE '<%' AND NOT regexp_matches(file, '^<(stdin|ipython-input|python-input)')
    OR _package_of(file) = '' AND regexp_matches(file, '/lib(64)?/python3\.\d+t?/');

-- A program that is itself installed is the outermost package on the stack, other than those that
-- only read a command line.
CREATE MACRO _program_package(packages) AS list_filter(
    packages,
    lambda p: p NOT IN ('', 'absl', 'click', 'fire', 'hydra', 'jsonargparse', 'typer', 'tyro')
)[1];

CREATE MACRO _last_position(list, wanted) AS
    list_max(list_transform(list, lambda item, i: if(item = wanted, i, NULL)));

-- Each frame's package: '' for the program's own code, and NULL for no one's. `<string>` is the
-- program only under `python -c`.
CREATE MACRO _packages_of(files, folders) AS list_transform(files, lambda file: CASE
    WHEN file = '<string>' AND files[1] = file THEN ''
    WHEN NOT _is_no_ones_code(file) THEN _package_among(file, folders)
END);

-- Returns the position of the frame that is a stack's `location`.
CREATE MACRO _own_frame(files, folders) AS list_transform(
    [_packages_of(files, folders)],
    lambda packages: coalesce(
        _last_position(packages, ''), _last_position(packages, _program_package(packages)), len(packages)
    )
)[1];

CREATE MACRO step_stacks_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH listed AS (
    SELECT s.service, s.version, s.host, s.rank, process, unnest(json_transform(attributes, '[{
        "start_ns": "BIGINT",
        "attributes": {
            "step": "BIGINT", "thread_id": "BIGINT", "is_late": "BOOLEAN", "phase": "VARCHAR",
            "samples": "BIGINT", "time_ns": "BIGINT",
            "functions": "VARCHAR[]", "files": "VARCHAR[]", "lines": "BIGINT[]",
            "package_folders": "VARCHAR[]"
        }
    }]'), recursive := true)
    FROM _step_stacks AS s
    WHERE _is(s.service, service) AND _is(s.version, version)
      AND _is(s.host, host) AND _is(s.rank, rank)
      AND coalesce(last_ns >= since_ns, true)
), compiling AS (
    -- The recorder learns of a compile only when it ends.
    SELECT
        process, thread_id, start_ns,
        max(max(start_ns + duration_ns)) OVER (PARTITION BY process, thread_id ORDER BY start_ns) AS end_ns
    FROM _spans
    WHERE kind = 'compile' AND (until_ns IS NULL OR start_ns < until_ns)
    GROUP BY process, thread_id, start_ns
), summed AS (
    SELECT
        l.service, l.version, l.host, l.rank, l.process, l.thread_id, step, is_late,
        if(l.start_ns < c.end_ns AND l.phase IS DISTINCT FROM 'gc', 'compile', l.phase) AS phase,
        functions, files, lines, coalesce(package_folders, []) AS folders,
        min(l.start_ns) AS start_ns, _total(samples) AS samples, _total(time_ns) AS time_ns
    FROM listed AS l
    ASOF LEFT JOIN compiling AS c
        ON l.process = c.process AND l.thread_id = c.thread_id AND l.start_ns >= c.start_ns
    WHERE _in_time(l.start_ns, l.start_ns, since_ns, until_ns)
    GROUP BY ALL
), located AS (
    SELECT files, folders, _own_frame(files, folders) AS position
    FROM (SELECT DISTINCT files, folders FROM summed)
)
SELECT
    s.service, s.version, s.host, s.rank, process, thread_id, step, start_ns, is_late, phase,
    functions[-1] AS function, files[-1] AS file, nullif(lines[-1], 0) AS line,
    _frame_text(functions[position], files[position], lines[position]) AS location,
    samples, time_ns,
    list_transform(functions, lambda name, i: _frame_text(name, files[i], lines[i])) AS stack,
    functions, files, lines
FROM summed AS s JOIN located USING (files, folders);

CREATE VIEW step_stacks AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- The thread that began the step, which is the one that was sampled.
    thread_id,
    -- The step in which it was sampled.
    step,
    -- The time of its first sample.
    start_ns,
    -- True if it was sampled because the step was overdue, and false in a survey.
    is_late,
    -- The innermost phase at those samples, such as `data` or `gc`; NULL outside every phase. It is
    -- `compile` only once the compile has ended.
    phase,
    -- The innermost function's qualified name.
    function,
    -- Its file.
    file,
    -- The line that it was at.
    line,
    -- The innermost frame of the program's own code, as `function (file:line)`: not Python's, an
    -- installed package's or gputrail's. With none, it is the innermost in the package that was run,
    -- or else the innermost of all.
    location,
    -- How many samples it stands for. They come more rarely the later a step is, so add up `time_ns`.
    samples,
    -- The wall time that they stand for: each, the time since the one before.
    time_ns,
    -- The whole stack, the outermost frame first, with each written as `location` is.
    stack,
    -- The same frames' functions.
    functions,
    -- Their files.
    files,
    -- Their lines; 0 where there is none.
    lines
FROM step_stacks_where();
