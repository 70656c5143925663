-- Fills an installation with :sandboxes sandboxes and :audit_rows audit rows. No sandbox is
-- running, since its host would report it lost, and the rows' hashes are not real.
SET synchronous_commit = off;
SELECT id AS team FROM teams ORDER BY created_at LIMIT 1 \gset
SELECT id AS host FROM hosts LIMIT 1 \gset

INSERT INTO sandboxes (
    id, team, name, template, cpus, memory_mib, disk_mib, metadata, settings, env, wanted,
    observed, generation, host, isolation, has_run, first_start_path, first_start_ms, created_by,
    created_at, started_at, deadline, ended_at, end_cause, end_reason
)
SELECT 'i' || lpad(n::text, 19, '0'), :'team', 'seeded-' || n, 'base', 1, 512, 1024,
    jsonb_build_object('job', n::text), '{}', '{}', state, state, 1, :'host', 'gvisor', true,
    'pool', 10 + n % 40, 'key:default', at, at, now() + '1 day',
    CASE WHEN ended THEN now() END, CASE WHEN ended THEN 'killed' END,
    CASE WHEN ended THEN 'it was killed' END
FROM generate_series(1, :sandboxes) AS n,
    LATERAL (SELECT n % 2 = 0 AS ended, now() - (:sandboxes - n) * interval '1 second' AS at) AS a,
    LATERAL (SELECT CASE WHEN ended THEN 'ended' ELSE 'paused' END AS state) AS b;

INSERT INTO approvals (
    id, team, sandbox, started_by, rule, method, url, headers, body_start, body_continues,
    created_at, expires_at, held_until, state, scope
)
SELECT gen_random_uuid(), team, id, created_by, 'ask api.example.test', 'POST',
    'https://api.example.test/deploy', '[]', '', false, started_at, deadline, deadline,
    CASE state WHEN 'ended' THEN 'denied' ELSE 'waiting' END, 'once'
FROM sandboxes WHERE name LIKE 'seeded-%';

-- The rare values are in the 60 oldest rows: the worst place for a list that starts at the newest.
BEGIN;
INSERT INTO audit_heads VALUES (:'team', 0, sha256('')) ON CONFLICT DO NOTHING;
SELECT seq AS last_seq FROM audit_heads WHERE team = :'team' FOR UPDATE \gset
INSERT INTO audit (team, seq, id, time, kind, actor, sandbox, outcome, detail, hash)
SELECT :'team', :last_seq + n, lpad(to_hex(n), 32, '0')::uuid,
    now() - (:audit_rows - n) * interval '50 milliseconds',
    CASE WHEN rare THEN 'secret.use'
        ELSE (ARRAY['egress.request', 'command.start', 'command.exit', 'file.write'])[1 + n % 4] END,
    CASE WHEN rare THEN 'person:rare' ELSE 'key:default' END,
    'i' || lpad((1 + n::bigint * :sandboxes / (:audit_rows + 1))::text, 19, '0'),
    CASE WHEN rare THEN 'expired' WHEN n % 50 = 0 THEN 'denied' ELSE 'allowed' END,
    '{"host":"api.example.test","port":443,"method":"GET","path":"/v1/items"}', sha256('')
FROM generate_series(1, :audit_rows) AS n, LATERAL (SELECT n <= 60 AS rare) AS a;
UPDATE audit_heads SET seq = seq + :audit_rows WHERE team = :'team';
COMMIT;

VACUUM ANALYZE;
