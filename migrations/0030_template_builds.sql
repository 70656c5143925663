-- A build ends with its template, which is how removing a template cancels it.
CREATE TABLE builds (
    id uuid PRIMARY KEY,
    template text NOT NULL REFERENCES templates ON DELETE CASCADE,
    -- Set on the template once the build is ready.
    tags text[] NOT NULL,
    resources jsonb NOT NULL,
    status text NOT NULL DEFAULT 'waiting',
    -- A `BuildProgress` as JSON.
    progress jsonb NOT NULL DEFAULT '{}',
    failure text,
    failed_step text,
    -- What it made. It is the tags that hold that snapshot, not this.
    snapshot uuid,
    -- An unfinished build that has not reported by then was interrupted.
    alive_until timestamptz NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX builds_by_template ON builds (template);
CREATE INDEX builds_unfinished ON builds (alive_until) WHERE status IN ('waiting', 'building');

CREATE TABLE build_logs (
    build uuid NOT NULL REFERENCES builds ON DELETE CASCADE,
    -- From 0, without gaps.
    number integer NOT NULL,
    -- A `BuildLine` as JSON.
    line jsonb NOT NULL,
    PRIMARY KEY (build, number)
);

-- What a step made of the snapshot before it. The key is a hash of both.
CREATE TABLE build_cache (
    team uuid NOT NULL REFERENCES teams,
    key bytea NOT NULL,
    snapshot uuid NOT NULL REFERENCES snapshots,
    kept_until timestamptz NOT NULL,
    PRIMARY KEY (team, key)
);
CREATE INDEX build_cache_by_snapshot ON build_cache (snapshot);

-- Archives that steps copy from. Each is the object `uploads/TEAM/ID`.
CREATE TABLE build_uploads (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    -- The uploader's name for the content.
    digest text NOT NULL,
    -- Until it is ready, the most that it may grow to.
    bytes bigint NOT NULL,
    ready boolean NOT NULL DEFAULT false,
    kept_until timestamptz NOT NULL
);
CREATE INDEX build_uploads_by_digest ON build_uploads (team, digest);

CREATE OR REPLACE VIEW snapshot_holders AS
    SELECT root AS snapshot FROM snapshots
    UNION ALL SELECT snapshot FROM sandboxes
    UNION ALL SELECT snapshot FROM template_tags
    UNION ALL SELECT snapshot FROM build_cache;

-- The cache holds chunks as a tag does, so a team that is over its storage quota starts no build
-- and caches no step. `check_quota` comes with the quotas.
CREATE FUNCTION check_cached_step() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_quota(NEW.team, false, true);
    RETURN NULL;
END $$;
CREATE TRIGGER check_storage AFTER INSERT OR UPDATE OF snapshot ON build_cache
    FOR EACH ROW EXECUTE FUNCTION check_cached_step();

CREATE FUNCTION check_build() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_quota(team, false, true) FROM templates WHERE id = NEW.template;
    RETURN NULL;
END $$;
CREATE TRIGGER check_storage AFTER UPDATE OF status ON builds
    FOR EACH ROW WHEN (NEW.status = 'building') EXECUTE FUNCTION check_build();
