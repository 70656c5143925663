-- Everything with a manifest in the object store: root images, and sandboxes' files and memory.
CREATE TABLE snapshots (
    id uuid PRIMARY KEY,
    -- NULL for a built-in image, which all teams share.
    team uuid REFERENCES teams,
    -- Whether all of it is in the store.
    ready boolean NOT NULL DEFAULT false,
    root uuid REFERENCES snapshots,
    has_memory boolean NOT NULL DEFAULT false,
    -- What it added to the store when it was written.
    bytes_stored bigint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- After this it lasts only while `snapshot_holders` names it.
    kept_until timestamptz NOT NULL
);
CREATE INDEX snapshots_by_root ON snapshots (root);

-- A row lasts as long as some snapshot pins it, and its serial is never used again.
CREATE TABLE chunks (
    serial bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- A team, or all zeros for built-in images.
    scope uuid NOT NULL,
    hash bytea NOT NULL,
    stored boolean NOT NULL DEFAULT false,
    -- A snapshot that pins it could not be read, so its next writer stores it again.
    suspect boolean NOT NULL DEFAULT false,
    UNIQUE (scope, hash)
);

CREATE TABLE chunk_pins (
    snapshot uuid NOT NULL REFERENCES snapshots,
    chunk bigint NOT NULL REFERENCES chunks,
    PRIMARY KEY (snapshot, chunk)
);
CREATE INDEX chunk_pins_by_chunk ON chunk_pins (chunk);

-- Objects that nothing refers to any more, until the store has deleted them.
CREATE TABLE dead_manifests (snapshot uuid PRIMARY KEY);
CREATE TABLE dead_chunks (serial bigint PRIMARY KEY, scope uuid NOT NULL, hash bytea NOT NULL);

ALTER TABLE sandboxes
    -- What it was last started from or paused into. NULL means `base`, and that it has ended.
    ADD COLUMN snapshot uuid REFERENCES snapshots,
    ADD COLUMN paused_at timestamptz;
CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot) WHERE snapshot IS NOT NULL;
CREATE INDEX sandboxes_to_resume ON sandboxes (paused_at)
    WHERE wanted = 'running' AND observed = 'paused';

CREATE TABLE templates (
    id text PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    name text,
    created_by text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (team, name)
);

CREATE TABLE template_tags (
    template text NOT NULL REFERENCES templates ON DELETE CASCADE,
    tag text NOT NULL,
    snapshot uuid NOT NULL REFERENCES snapshots,
    -- A `template::Defaults` as JSON.
    defaults jsonb NOT NULL,
    -- Set if this is a snapshot that a user took of a sandbox.
    source_sandbox text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (template, tag)
);
CREATE INDEX template_tags_by_snapshot ON template_tags (snapshot);

-- Every column that refers to a snapshot belongs here.
CREATE VIEW snapshot_holders AS
    SELECT root AS snapshot FROM snapshots
    UNION ALL SELECT snapshot FROM sandboxes
    UNION ALL SELECT snapshot FROM template_tags;
