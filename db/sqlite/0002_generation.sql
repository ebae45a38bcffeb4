-- As in ../0002_generation.sql.
ALTER TABLE endpoints ADD COLUMN generation INTEGER NOT NULL DEFAULT 0
