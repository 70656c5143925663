CREATE TABLE mcp_servers (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    name text NOT NULL,
    -- An `mcp::Transport`. It names secrets and holds none.
    transport jsonb NOT NULL,
    -- Its OAuth client and tokens, and the person who granted them.
    sealed bytea,
    authorized_by text,
    created_at timestamptz NOT NULL,
    UNIQUE (team, name),
    CHECK ((sealed IS NULL) = (authorized_by IS NULL))
);

-- What any replica needs to go on talking to a server for a sandbox.
CREATE TABLE mcp_sessions (
    sandbox text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    -- No reference: a built-in server has no row, and a removed one's sandbox has yet to be ended.
    server uuid NOT NULL,
    -- The sandbox that was made for the server.
    home text,
    -- NULL until the server has been initialised.
    protocol_version text,
    -- A remote server's `Mcp-Session-Id`.
    remote_id text,
    PRIMARY KEY (sandbox, server)
);
CREATE INDEX mcp_sessions_with_homes ON mcp_sessions (sandbox) WHERE home IS NOT NULL;
