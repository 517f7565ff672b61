-- Gives each process the labels that it was selected by, and for the others those that it had last.
CREATE MACRO _labels(service, version, rank) AS TABLE
SELECT
    nullif(coalesce(service, p.service), '') AS service,
    nullif(coalesce(version, p.version), '') AS version,
    p.host,
    coalesce(rank, p.rank) AS rank,
    process
FROM _processes AS p;
