-- Times are Unix milliseconds, as on the wire.

-- A change to a user's endpoints must move this revision on from the one that it read.
CREATE TABLE bridge.directories (
    user_id  uuid PRIMARY KEY,
    revision bigint NOT NULL
);

CREATE TABLE bridge.endpoints (
    user_id          uuid NOT NULL,
    machine_id       uuid NOT NULL,
    device_name      text NOT NULL,
    platform         text NOT NULL,
    os_version       text NOT NULL,
    arch             text NOT NULL,
    client_version   text NOT NULL,
    protocol_version integer NOT NULL,
    alias            text,
    status           text NOT NULL CHECK (status IN ('active', 'revoked')),
    created_at       bigint NOT NULL,
    updated_at       bigint NOT NULL,
    -- The last revocation, or 0. It outlasts a restore, so that older connections stay shut out.
    revoked_at       bigint NOT NULL,
    last_seen_at     bigint NOT NULL,
    PRIMARY KEY (user_id, machine_id)
);
