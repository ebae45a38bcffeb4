-- The tables of ../0001_endpoints.sql, and the login sessions that `bridge dev` makes for itself.

CREATE TABLE directories (
    user_id  TEXT PRIMARY KEY,
    revision INTEGER NOT NULL
);

CREATE TABLE endpoints (
    user_id          TEXT NOT NULL,
    machine_id       TEXT NOT NULL,
    device_name      TEXT NOT NULL,
    platform         TEXT NOT NULL,
    os_version       TEXT NOT NULL,
    arch             TEXT NOT NULL,
    client_version   TEXT NOT NULL,
    protocol_version INTEGER NOT NULL,
    alias            TEXT,
    status           TEXT NOT NULL CHECK (status IN ('active', 'revoked')),
    created_at       INTEGER NOT NULL,
    updated_at       INTEGER NOT NULL,
    revoked_at       INTEGER NOT NULL,
    last_seen_at     INTEGER NOT NULL,
    PRIMARY KEY (user_id, machine_id)
);

CREATE TABLE sessions (
    cookie  TEXT PRIMARY KEY,
    user_id TEXT NOT NULL
);
