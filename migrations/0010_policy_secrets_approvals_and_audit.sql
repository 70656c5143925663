-- Every column named `sealed` or `access` is encrypted under the master key.

-- Keys that stay the same when the master key is rotated.
CREATE TABLE installation_keys (
    name text PRIMARY KEY,
    sealed bytea NOT NULL
);

ALTER TABLE teams
    -- The file as it was applied, comments and all. NULL means the built-in one.
    ADD COLUMN policy text,
    ADD COLUMN policy_version bigint NOT NULL DEFAULT 0,
    -- Grows with every change of policy or secrets.
    ADD COLUMN rules_version bigint NOT NULL DEFAULT 1;

-- The version of a sandbox's rules is its `access_version` plus its team's `rules_version`.
ALTER TABLE sandboxes
    -- What it asked to reach and use. NULL if it asked for nothing, and once it has ended.
    ADD COLUMN access bytea,
    ADD COLUMN access_version bigint NOT NULL DEFAULT 0;

CREATE TABLE secrets (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    name text NOT NULL,
    folded_name text NOT NULL GENERATED ALWAYS AS (lower(name COLLATE "C")) STORED,
    version integer NOT NULL,
    sealed bytea NOT NULL,
    hosts text[] NOT NULL,
    metadata jsonb NOT NULL,
    expires_at timestamptz,
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL,
    UNIQUE (team, folded_name)
);

CREATE TABLE approvals (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    sandbox text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    started_by text NOT NULL,
    rule text NOT NULL,
    method text NOT NULL,
    url text NOT NULL,
    headers jsonb NOT NULL,
    body_start bytea NOT NULL,
    body_continues boolean NOT NULL,
    created_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    -- Renewed by the replica that holds the request, so that its crash withdraws it.
    held_until timestamptz NOT NULL,

    state text NOT NULL CHECK (state IN ('waiting', 'approved', 'denied', 'expired', 'withdrawn')),
    scope text NOT NULL CHECK (scope IN ('once', 'sandbox')),
    decided_by text
);
CREATE INDEX approvals_waiting ON approvals (team, created_at) WHERE state = 'waiting';
CREATE INDEX approvals_by_sandbox ON approvals (sandbox);

-- Events that are not in the chain yet. Appending takes no lock that another writer wants.
CREATE TABLE audit_inbox (
    arrival bigint GENERATED ALWAYS AS IDENTITY,
    team uuid NOT NULL,
    -- An `audit::Event` as JSON.
    event text NOT NULL,
    PRIMARY KEY (team, arrival)
);

CREATE TABLE audit (
    team uuid NOT NULL,
    seq bigint NOT NULL,
    id uuid NOT NULL,
    time timestamptz NOT NULL,
    kind text NOT NULL,
    actor text NOT NULL,
    sandbox text,
    outcome text NOT NULL,
    -- JSON, kept as text since the hash covers its very bytes.
    detail text NOT NULL,
    hash bytea NOT NULL,
    PRIMARY KEY (team, seq),
    UNIQUE (team, id)
);
CREATE INDEX audit_by_sandbox ON audit (team, sandbox, seq);
CREATE INDEX audit_by_time ON audit USING brin (time);

-- The end of each chain. Whoever extends one locks its row.
CREATE TABLE audit_heads (
    team uuid PRIMARY KEY,
    seq bigint NOT NULL,
    hash bytea NOT NULL
);
