BEGIN TRANSACTION;
CREATE TABLE directories (
    user_id  TEXT PRIMARY KEY,
    revision INTEGER NOT NULL
);
INSERT INTO "directories" VALUES('2c8607d9-a53b-449d-8976-2dc4c68a11ce',1798915178638);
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
INSERT INTO "endpoints" VALUES('2c8607d9-a53b-449d-8976-2dc4c68a11ce','68a29a3d-bcac-44e2-8bb6-37b0071f015b','Work laptop','macos','15.2','arm64','1.0.0',1,NULL,'active',1798915176811,1798915176811,0,1798915176835);
INSERT INTO "endpoints" VALUES('2c8607d9-a53b-449d-8976-2dc4c68a11ce','c80dd5e6-6123-4537-8a2e-151a5d347e0c','书房 🐒','windows','15.2','arm64','1.0.0',1,'办公电脑','active',1798915176815,1798915176826,0,1798915176838);
INSERT INTO "endpoints" VALUES('2c8607d9-a53b-449d-8976-2dc4c68a11ce','6a7768ea-2276-4451-8315-0a11084e4923','Phone','ios','15.2','arm64','1.0.0',1,NULL,'revoked',1798915176822,1798915176831,1798915176831,1798915176834);
INSERT INTO "endpoints" VALUES('2c8607d9-a53b-449d-8976-2dc4c68a11ce','8709623d-07d9-42d1-979f-e36c91c5bf9c','echo','linux','7.3.0-fc-v793','x86_64','0.1.0',1,NULL,'active',1798915176788,1798915176788,0,1798915178670);
CREATE TABLE sessions (
    cookie  TEXT PRIMARY KEY,
    user_id TEXT NOT NULL
);
INSERT INTO "sessions" VALUES('d4496f76-9dcf-4ecc-808f-252ba2da93a9','2c8607d9-a53b-449d-8976-2dc4c68a11ce');
COMMIT;
PRAGMA user_version = 1;
