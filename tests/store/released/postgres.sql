CREATE SCHEMA bridge;
CREATE TABLE bridge.directories (
    user_id uuid NOT NULL,
    revision bigint NOT NULL
);
CREATE TABLE bridge.endpoints (
    user_id uuid NOT NULL,
    machine_id uuid NOT NULL,
    device_name text NOT NULL,
    platform text NOT NULL,
    os_version text NOT NULL,
    arch text NOT NULL,
    client_version text NOT NULL,
    protocol_version integer NOT NULL,
    alias text,
    status text NOT NULL,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    revoked_at bigint NOT NULL,
    last_seen_at bigint NOT NULL,
    CONSTRAINT endpoints_status_check CHECK ((status = ANY (ARRAY['active'::text, 'revoked'::text])))
);
CREATE TABLE bridge.migrations (
    version integer NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);
INSERT INTO bridge.directories VALUES ('89ff5e5f-569d-4025-becf-4f2d93372c02', 1798915174645);
INSERT INTO bridge.endpoints VALUES ('89ff5e5f-569d-4025-becf-4f2d93372c02', '28f905a2-4b14-4c00-a4e2-9971a1b4cfe8', '书房 🐒', 'windows', '15.2', 'arm64', '1.0.0', 1, '办公电脑', 'active', 1798915174563, 1798915174636, 0, 1798915174651);
INSERT INTO bridge.endpoints VALUES ('89ff5e5f-569d-4025-becf-4f2d93372c02', '904d710c-f170-4a2f-be58-40dc7ddd1706', 'Work laptop', 'macos', '15.2', 'arm64', '1.0.0', 1, NULL, 'active', 1798915174555, 1798915174555, 0, 1798915174650);
INSERT INTO bridge.endpoints VALUES ('89ff5e5f-569d-4025-becf-4f2d93372c02', '93aada2a-c8b5-4649-b221-d8620909e076', 'Phone', 'ios', '15.2', 'arm64', '1.0.0', 1, NULL, 'revoked', 1798915174566, 1798915174645, 1798915174645, 1798915174649);
INSERT INTO bridge.migrations VALUES (1, '2027-01-02 18:39:34.453607+00');
ALTER TABLE ONLY bridge.directories
    ADD CONSTRAINT directories_pkey PRIMARY KEY (user_id);
ALTER TABLE ONLY bridge.endpoints
    ADD CONSTRAINT endpoints_pkey PRIMARY KEY (user_id, machine_id);
ALTER TABLE ONLY bridge.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (version);
