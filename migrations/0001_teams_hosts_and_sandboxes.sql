CREATE TABLE teams (
    id uuid PRIMARY KEY,
    name text NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- Hosts serve every team.
CREATE TABLE hosts (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    address text NOT NULL,
    isolation text NOT NULL,
    runtime_version text NOT NULL,
    templates text[] NOT NULL,
    registries text[] NOT NULL,
    seen_at timestamptz NOT NULL
);

CREATE TABLE pool_targets (
    team uuid NOT NULL REFERENCES teams,
    template text NOT NULL,
    target integer NOT NULL CHECK (target >= 0),
    PRIMARY KEY (team, template)
);

CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    name text,
    template text NOT NULL,
    cpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    metadata jsonb NOT NULL,
    settings jsonb NOT NULL,
    -- Needed to start it again, and emptied when it ends.
    env jsonb NOT NULL,

    wanted text NOT NULL CHECK (wanted IN ('running', 'paused', 'ended')),
    observed text NOT NULL CHECK (observed IN ('starting', 'running', 'paused', 'ended')),
    generation bigint NOT NULL,
    state text NOT NULL
        GENERATED ALWAYS AS (CASE wanted WHEN 'ended' THEN 'ended' ELSE observed END) STORED,
    host uuid NOT NULL REFERENCES hosts,
    isolation text NOT NULL,
    start_path text,
    -- Until it has run, nobody has put anything in it, and its row may be thrown away.
    has_run boolean NOT NULL DEFAULT false,

    -- A key lasts as long as its row. The hash tells a retry from another request.
    idempotency_key text,
    request_hash bytea,

    created_by text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz NOT NULL,
    deadline timestamptz NOT NULL,
    ended_at timestamptz,
    end_cause text,
    end_reason text,

    CHECK (num_nulls(ended_at, end_cause, end_reason) = CASE wanted WHEN 'ended' THEN 0 ELSE 3 END),
    CHECK ((idempotency_key IS NULL) = (request_hash IS NULL))
);
CREATE UNIQUE INDEX sandboxes_by_name ON sandboxes (team, name)
    WHERE name IS NOT NULL AND wanted <> 'ended';
CREATE INDEX sandboxes_by_any_name ON sandboxes (team, name) WHERE name IS NOT NULL;
CREATE UNIQUE INDEX sandboxes_by_idempotency_key ON sandboxes (team, idempotency_key)
    WHERE idempotency_key IS NOT NULL;
CREATE INDEX sandboxes_by_state ON sandboxes (team, state);
CREATE INDEX sandboxes_by_host ON sandboxes (host) WHERE observed IN ('starting', 'running');
CREATE INDEX sandboxes_by_end ON sandboxes (ended_at) WHERE observed = 'ended';

-- Always true. Called with false, it lets the transaction commit without waiting for the disk,
-- in the same round trip. That is for writes which nobody is told of, or which would be redone.
CREATE FUNCTION commit_durably(durable boolean) RETURNS boolean VOLATILE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
    RETURN true;
END
$$;
