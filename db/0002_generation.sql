-- The generation of the endpoint's latest hello, or 0 if it has made none since this migration.
-- If Redis loses its data, this shows an instance that one of its connections was replaced.
ALTER TABLE bridge.endpoints ADD COLUMN generation bigint NOT NULL DEFAULT 0
