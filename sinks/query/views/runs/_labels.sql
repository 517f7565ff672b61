-- A process's last labels, or those that it was chosen by.
CREATE MACRO _labels(service, version, rank) AS TABLE
SELECT
    nullif(coalesce(service, p.service), '') AS service,
    nullif(coalesce(version, p.version), '') AS version,
    p.host,
    coalesce(rank, p.rank) AS rank,
    process
FROM _processes AS p;
