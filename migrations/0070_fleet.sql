-- How long the control plane has been up, over all time. Replicas advance it every second, and a
-- longer gap is an outage, which does not count. It can never run faster than a host's lease does.
CREATE TABLE fleet_clock (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    uptime interval NOT NULL,
    ticked_at timestamptz NOT NULL
);
INSERT INTO fleet_clock (uptime, ticked_at) VALUES ('0', now());

CREATE FUNCTION counted_since(ticked_at timestamptz) RETURNS interval VOLATILE LANGUAGE sql AS $$
    SELECT least(greatest(clock_timestamp() - ticked_at, '0'), '2 seconds')
$$;

CREATE FUNCTION fleet_uptime() RETURNS interval VOLATILE LANGUAGE sql AS $$
    SELECT uptime + counted_since(ticked_at) FROM fleet_clock
$$;

ALTER TABLE hosts
    -- NULL from its joining to its first report, and until then its facts are blank.
    ALTER COLUMN seen_at DROP NOT NULL,
    ADD COLUMN platform text NOT NULL DEFAULT '',
    ADD COLUMN max_sandboxes bigint NOT NULL DEFAULT 0,
    ADD COLUMN memory_mib bigint NOT NULL DEFAULT 0,
    -- The key that it joined with. NULL for the host inside `berth up`.
    ADD COLUMN public_key bytea,
    -- The fleet's uptime at the last contact.
    ADD COLUMN heard_at interval,
    -- Set once its lease and the margin have passed. It stays until all that it held is given up.
    ADD COLUMN lost boolean NOT NULL DEFAULT false,
    ADD COLUMN draining boolean NOT NULL DEFAULT false,
    -- The row stays, so that its certificate is refused.
    ADD COLUMN removed_at timestamptz,
    -- Every report rewrites the row, and spare room keeps that out of the index.
    SET (fillfactor = 50);

CREATE TABLE join_tokens (
    hash bytea PRIMARY KEY,
    created_by text NOT NULL,
    expires_at timestamptz NOT NULL,
    used_by uuid
);

ALTER TABLE snapshots
    -- The one host that may write it. Any host may write a built-in image.
    ADD COLUMN writer uuid REFERENCES hosts,
    -- The writer's at that time.
    ADD COLUMN platform text;

-- Whether its last resume was of a pause that nobody asked for, and so must not be given up.
ALTER TABLE sandboxes ADD COLUMN moving boolean NOT NULL DEFAULT false;

-- Which operation, of any replica, has a sandbox in hand. Its holder keeps extending it.
CREATE TABLE turns (
    sandbox text PRIMARY KEY,
    holder uuid NOT NULL,
    held_until timestamptz NOT NULL
);
