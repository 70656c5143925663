-- Gives each host :per_host running sandboxes, and prints what the hosts must then report.
-- One host's rows lie far apart, as they would after a day's creates.
SET synchronous_commit = off;

-- These are within their quota, and checking it for each row would take minutes.
BEGIN;
CREATE TEMPORARY TABLE kept_quotas AS SELECT * FROM quotas;
DELETE FROM quotas;
INSERT INTO sandboxes (
    id, team, template, cpus, memory_mib, disk_mib, metadata, settings, env, wanted, observed,
    generation, host, isolation, has_run, start_path, first_start_path, first_start_ms, created_by,
    started_at, deadline
)
SELECT left(md5(gen_random_uuid()::text), 20), teams[1 + n % cardinality(teams)], 'base', 2, 512,
    10240, jsonb_build_object('job', n::text),
    '{"on_timeout": "kill", "auto_resume": false, "min_isolation": null, "volumes": [],
        "ingress": {"private_ports": false, "mask_host": null, "https_ports": []},
        "default_user": "user", "default_workdir": "/home/user"}',
    '{}', 'running', 'running', 1, hosts.id, 'gvisor', true, 'pool', 'pool', 10, 'key:seed', at,
    at + '1 day'
FROM generate_series(1, :per_host) AS n, hosts,
    (SELECT array_agg(team) AS teams FROM kept_quotas) AS a,
    LATERAL (SELECT date_trunc('second', now()) - n * interval '1 second' AS at) AS b
ORDER BY n DESC;
INSERT INTO quotas SELECT * FROM kept_quotas;

-- As the meter would, so that the first creates do not wait for it.
WITH taken AS (DELETE FROM use_changes RETURNING *)
INSERT INTO use_changes (team, sandboxes, cpus, memory_mib)
SELECT team, sum(sandboxes), sum(cpus), sum(memory_mib) FROM taken GROUP BY team;
COMMIT;

VACUUM ANALYZE;
CHECKPOINT;

SELECT host, sandboxes.id, (extract(epoch FROM deadline) * 1000)::bigint, rules_version
FROM sandboxes JOIN teams ON teams.id = team;
