-- Gives each host :per_host running sandboxes, and prints what the hosts must then report.
-- One host's rows lie far apart, as they would after a day's creates.
SET synchronous_commit = off;

-- The triggers would check the quota for each row, which takes minutes.
BEGIN;
SET LOCAL session_replication_role = replica;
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
    (SELECT array_agg(team) AS teams FROM quotas) AS a,
    LATERAL (SELECT date_trunc('second', now()) - n * interval '1 second' AS at) AS b
ORDER BY n DESC;
INSERT INTO use_changes (team, sandboxes, cpus, memory_mib)
SELECT team, count(*), sum(cpus), sum(memory_mib) FROM sandboxes GROUP BY team;
COMMIT;

VACUUM ANALYZE;
CHECKPOINT;

SELECT host, sandboxes.id, (extract(epoch FROM deadline) * 1000)::bigint, rules_version
FROM sandboxes JOIN teams ON teams.id = team;
