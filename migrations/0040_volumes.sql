-- A row is written before its image and deleted after it. The sandboxes that mount a volume name
-- it in their settings.
CREATE TABLE volumes (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    name text NOT NULL,
    size_mib integer NOT NULL CHECK (size_mib > 0),
    state text NOT NULL CHECK (state IN ('creating', 'ready', 'deleting')),
    created_at timestamptz NOT NULL DEFAULT now(),
    -- When a create or a delete that was cut short may be cleared up.
    sweep_at timestamptz,

    CHECK ((state = 'ready') = (sweep_at IS NULL))
);
CREATE UNIQUE INDEX volumes_by_name ON volumes (team, name) WHERE state <> 'deleting';
CREATE INDEX volumes_to_sweep ON volumes (sweep_at) WHERE sweep_at IS NOT NULL;
