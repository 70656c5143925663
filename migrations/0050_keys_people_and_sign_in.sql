-- A removed team keeps its name and its audit trail. Only operators can still enter it.
ALTER TABLE teams ADD COLUMN removed_at timestamptz;

-- One row, for what holds across teams.
CREATE TABLE organisation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The file as it was applied. NULL caps nothing.
    policy text,
    policy_version bigint NOT NULL DEFAULT 0
);
INSERT INTO organisation DEFAULT VALUES;

-- Programs hold keys and people hold tokens. Of both, only a hash is kept.
CREATE TABLE api_keys (
    id uuid PRIMARY KEY,
    team uuid NOT NULL REFERENCES teams,
    name text NOT NULL,
    hash bytea NOT NULL UNIQUE,
    hint text NOT NULL,
    scopes text[] NOT NULL,
    created_by text NOT NULL,
    created_at timestamptz NOT NULL,
    expires_at timestamptz,
    last_used_at timestamptz,
    revoked_at timestamptz
);
CREATE UNIQUE INDEX api_keys_by_name ON api_keys (team, name) WHERE revoked_at IS NULL;

-- A person is forgotten once they are in no team and are no operator.
CREATE TABLE people (
    name text PRIMARY KEY,
    -- The identity provider's issuer and subject, from the first sign-in through it.
    subject text UNIQUE,
    -- Who made them an operator. NULL if they are none.
    operator_source text CHECK (operator_source IN ('manual', 'oidc'))
);

CREATE TABLE memberships (
    team uuid NOT NULL REFERENCES teams,
    person text NOT NULL REFERENCES people,
    role text NOT NULL CHECK (role IN ('viewer', 'member', 'approver', 'administrator')),
    source text NOT NULL CHECK (source IN ('manual', 'oidc')),
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (team, person)
);
CREATE INDEX memberships_by_person ON memberships (person);

-- Bearer tokens and the console's sessions. The hash covers the prefix that tells them apart.
CREATE TABLE person_tokens (
    hash bytea PRIMARY KEY,
    person text NOT NULL REFERENCES people ON DELETE CASCADE,
    -- Where a call acts if it names no team.
    team uuid NOT NULL REFERENCES teams,
    expires_at timestamptz
);
CREATE INDEX person_tokens_by_person ON person_tokens (person);

-- Each is exchanged, once, for a token or a session.
CREATE TABLE sign_in_codes (
    hash bytea PRIMARY KEY,
    person text NOT NULL REFERENCES people ON DELETE CASCADE,
    team uuid NOT NULL REFERENCES teams,
    -- If set, only whoever knows the text with this SHA-256 can use the code.
    challenge text,
    expires_at timestamptz NOT NULL,
    token_expires_at timestamptz NOT NULL
);
