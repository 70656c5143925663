-- Every host reports every second, so comparing a report with its rows must not read them.

-- What a host must say of a running sandbox: its ID, its generation and the deadline that the host
-- holds. NULL in any other state. `Tally` in the store computes the same from a report.
ALTER TABLE sandboxes
    ADD COLUMN fingerprint bigint GENERATED ALWAYS AS (
        CASE WHEN observed = 'running' AND wanted <> 'ended' THEN
            ('x' || left(encode(sha256(id::bytea || int8send(generation) || int8send(
                floor(1000 * extract(epoch FROM deadline - timestamptz '1970-01-01 00:00+00'))::bigint
                + CASE WHEN settings ->> 'on_timeout' <> 'kill' THEN 86400000 ELSE 0 END
            )), 'hex'), 16))::bit(64)::bigint
        END
    ) STORED,
    -- The index below answers alone only for the pages that a vacuum has seen since their last change.
    SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_insert_scale_factor = 0.02);

DROP INDEX sandboxes_by_host;
CREATE INDEX sandboxes_by_host ON sandboxes (host, team)
    INCLUDE (fingerprint, access_version, deadline) WHERE observed IN ('starting', 'running');
