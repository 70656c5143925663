-- Quotas, usage and webhooks are kept by triggers, so that no way of changing a sandbox can miss
-- them, and each stands or falls with the change itself.

-- NULL means no limit.
CREATE TABLE quotas (
    team uuid PRIMARY KEY REFERENCES teams ON DELETE CASCADE,
    sandboxes bigint,
    cpus bigint,
    memory_mib bigint,
    stored_mib bigint,
    requests_per_second bigint
);

-- What a team uses is the sum of its rows. Writers only append, so they never wait for each other;
-- the meter folds a team's rows into one every few seconds.
CREATE TABLE use_changes (
    team uuid NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    -- False for a sandbox that holds its share of the quota but does not run yet.
    metered boolean NOT NULL DEFAULT true,
    sandboxes bigint NOT NULL DEFAULT 0,
    cpus bigint NOT NULL DEFAULT 0,
    memory_mib bigint NOT NULL DEFAULT 0,
    stored_bytes bigint NOT NULL DEFAULT 0,
    sandboxes_created bigint NOT NULL DEFAULT 0
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX use_changes_by_team ON use_changes (team);

CREATE TABLE usage_hours (
    team uuid NOT NULL REFERENCES teams ON DELETE CASCADE,
    hour timestamptz NOT NULL,
    sandboxes_created bigint NOT NULL,
    sandbox_seconds numeric NOT NULL,
    cpu_seconds numeric NOT NULL,
    memory_mib_seconds numeric NOT NULL,
    stored_byte_seconds numeric NOT NULL,
    PRIMARY KEY (team, hour)
);
CREATE INDEX usage_hours_by_hour ON usage_hours (hour);

-- Call it after appending what is being taken. Takers of one team pass it one at a time, each
-- holding the lock until its commit, so every sum includes all that was granted before.
CREATE FUNCTION check_quota(taker uuid, compute boolean, storage boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    quota quotas;
    used record;
    excess text;
BEGIN
    SELECT * INTO quota FROM quotas WHERE team = taker;
    IF num_nonnulls(quota.sandboxes, quota.cpus, quota.memory_mib, quota.stored_mib) = 0 THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('berth quota'), hashtext(taker::text));
    SELECT sum(sandboxes) AS sandboxes, sum(cpus) AS cpus, sum(memory_mib) AS memory_mib,
        ceil(sum(stored_bytes) / 1048576) AS stored_mib
    INTO used FROM use_changes WHERE team = taker;
    excess := CASE
        WHEN compute AND used.sandboxes > quota.sandboxes
            THEN format('%s running sandboxes; end or pause one', quota.sandboxes)
        WHEN compute AND used.cpus > quota.cpus
            THEN format('%s CPUs; end or pause a sandbox', quota.cpus)
        WHEN compute AND used.memory_mib > quota.memory_mib
            THEN format('%s MiB of memory; end or pause a sandbox', quota.memory_mib)
        WHEN storage AND used.stored_mib > quota.stored_mib
            THEN format('%s MiB stored; remove paused sandboxes, snapshots, templates, volumes '
                'or the build cache',
                quota.stored_mib)
    END;
    IF excess IS NOT NULL THEN
        RAISE USING ERRCODE = 'BQ001', MESSAGE = 'this would exceed the team''s quota of ' || excess;
    END IF;
END
$$;

-- A sandbox holds its share while it is wanted running, so a drain or a restart cannot lose it.
CREATE FUNCTION count_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.wanted = 'running' THEN
        INSERT INTO use_changes (team, metered, sandboxes, cpus, memory_mib)
        VALUES (OLD.team, OLD.observed = 'running', -1, -OLD.cpus, -OLD.memory_mib);
    END IF;
    IF NEW.wanted = 'running' THEN
        INSERT INTO use_changes (team, metered, sandboxes, cpus, memory_mib, sandboxes_created)
        VALUES (NEW.team, NEW.observed = 'running', 1, NEW.cpus, NEW.memory_mib,
            (NEW.has_run AND OLD.has_run IS NOT TRUE)::integer);
        IF OLD.wanted IS DISTINCT FROM 'running' THEN
            -- A team that stores too much may still resume, to get its work out.
            PERFORM check_quota(NEW.team, compute => true, storage => TG_OP = 'INSERT');
        END IF;
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER count_rows AFTER INSERT OR DELETE ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION count_sandbox();
CREATE TRIGGER count_changes AFTER UPDATE OF wanted, observed ON sandboxes
    FOR EACH ROW WHEN (OLD.wanted <> NEW.wanted OR OLD.observed <> NEW.observed)
    EXECUTE FUNCTION count_sandbox();

-- Before compression. Chunks are counted and never refused, since a refused pause could lose work.
ALTER TABLE chunks ADD COLUMN bytes integer NOT NULL DEFAULT 0;

CREATE FUNCTION count_chunks() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO use_changes (team, stored_bytes)
    SELECT scope, sum(bytes) * CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END FROM changed
    WHERE scope <> '00000000-0000-0000-0000-000000000000' GROUP BY scope;
    RETURN NULL;
END
$$;
CREATE TRIGGER count_added AFTER INSERT ON chunks REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_chunks();
CREATE TRIGGER count_removed AFTER DELETE ON chunks REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_chunks();

-- A snapshot or a build is refused when it is about to be kept, and its chunks are then collected.
CREATE FUNCTION check_tag() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_quota(team, compute => false, storage => true)
    FROM templates WHERE id = NEW.template;
    RETURN NULL;
END
$$;
CREATE TRIGGER check_storage AFTER INSERT OR UPDATE OF snapshot ON template_tags
    FOR EACH ROW EXECUTE FUNCTION check_tag();

-- A volume counts at its full size, so that filling it can never exceed the quota.
CREATE FUNCTION count_volume() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        INSERT INTO use_changes (team, stored_bytes) VALUES (OLD.team, OLD.size_mib * -1048576::bigint);
    ELSE
        INSERT INTO use_changes (team, stored_bytes) VALUES (NEW.team, NEW.size_mib * 1048576::bigint);
        PERFORM check_quota(NEW.team, compute => false, storage => true);
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER count_rows AFTER INSERT OR DELETE ON volumes
    FOR EACH ROW EXECUTE FUNCTION count_volume();

-- Its secret follows from its ID, and is not stored.
CREATE TABLE webhooks (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams ON DELETE CASCADE,
    url text NOT NULL,
    events text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX webhooks_by_team ON webhooks (team);

CREATE TABLE webhook_deliveries (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    -- No foreign key, so that removing a webhook can never fail a sandbox's change.
    webhook uuid NOT NULL,
    event text NOT NULL,
    sandbox text NOT NULL,
    data jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    state text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'delivered', 'failed')),
    attempts integer NOT NULL DEFAULT 0,
    -- While an attempt is under way, the time at which another replica may take it over.
    due_at timestamptz NOT NULL DEFAULT now(),
    last_result text
);
CREATE INDEX webhook_deliveries_by_time ON webhook_deliveries (webhook, created_at, id);
CREATE INDEX webhook_deliveries_due ON webhook_deliveries (webhook, due_at) WHERE state = 'pending';

CREATE FUNCTION announce_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    kind text := CASE
        WHEN NEW.state = 'running' AND OLD.has_run THEN 'sandbox.resumed'
        WHEN NEW.state = 'running' THEN 'sandbox.started'
        -- A resume that failed leaves it as it was.
        WHEN NEW.state = 'paused' AND OLD.state = 'running' THEN 'sandbox.paused'
        WHEN NEW.state = 'ended' THEN 'sandbox.ended'
    END;
BEGIN
    INSERT INTO webhook_deliveries (webhook, event, sandbox, data)
    SELECT webhooks.id, kind, NEW.id, jsonb_build_object(
        'id', NEW.id, 'team', teams.name, 'name', NEW.name, 'template', NEW.template,
        'cpus', NEW.cpus, 'memory_mib', NEW.memory_mib, 'metadata', NEW.metadata,
        'end_cause', NEW.end_cause, 'end_reason', NEW.end_reason)
    FROM webhooks JOIN teams ON teams.id = webhooks.team
    WHERE webhooks.team = NEW.team AND kind = ANY(events);
    RETURN NULL;
END
$$;
CREATE TRIGGER announce AFTER UPDATE OF wanted, observed ON sandboxes
    FOR EACH ROW WHEN (NEW.has_run AND OLD.state <> NEW.state) EXECUTE FUNCTION announce_sandbox();
