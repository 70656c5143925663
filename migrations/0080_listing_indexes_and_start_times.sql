-- The first page of a listing must not slow down as its table grows, so each filter has an index
-- in the listing's own order.
DROP INDEX sandboxes_by_state;
CREATE INDEX sandboxes_by_state ON sandboxes (team, state, started_at, id);

CREATE INDEX audit_by_kind ON audit (team, kind, seq);
CREATE INDEX audit_by_family ON audit (team, split_part(kind, '.', 1), seq);
CREATE INDEX audit_by_actor ON audit (team, actor, seq);
CREATE INDEX audit_by_outcome ON audit (team, outcome, seq);
CREATE INDEX audit_denials_by_time ON audit (team, time) WHERE outcome = 'denied';

-- How a sandbox first started. A resume replaces `start_path` and `started_at`, but not these.
ALTER TABLE sandboxes
    ADD COLUMN first_start_path text,
    ADD COLUMN first_start_ms double precision;
CREATE INDEX sandboxes_by_creation ON sandboxes (team, created_at);

CREATE FUNCTION note_first_start() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.first_start_path := NEW.start_path;
    NEW.first_start_ms := 1000 * extract(epoch FROM clock_timestamp() - NEW.created_at);
    RETURN NEW;
END
$$;
CREATE TRIGGER note_first_start BEFORE UPDATE OF has_run ON sandboxes
    FOR EACH ROW WHEN (NEW.has_run AND NOT OLD.has_run) EXECUTE FUNCTION note_first_start();
