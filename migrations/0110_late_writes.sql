-- A write that a stalled replica, host or object store delivers late must do no harm.

-- Set before a host lets a sandbox run on, whose pause this was. It can then never be recorded.
ALTER TABLE snapshots ADD COLUMN abandoned boolean NOT NULL DEFAULT false;

-- An upload can land after its object was deleted, so each is deleted once more, later.
ALTER TABLE dead_manifests
    ADD COLUMN due_at timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN again boolean NOT NULL DEFAULT true;
CREATE INDEX dead_manifests_due ON dead_manifests (due_at);
ALTER TABLE dead_chunks
    ADD COLUMN due_at timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN again boolean NOT NULL DEFAULT true;
CREATE INDEX dead_chunks_due ON dead_chunks (due_at);

-- A deleted volume, until each host has said that it sees no image of it. One may have been away
-- at the deletion, or still formatting.
CREATE TABLE dead_volumes (
    id uuid PRIMARY KEY,
    unconfirmed uuid[] NOT NULL,
    due_at timestamptz NOT NULL
);
