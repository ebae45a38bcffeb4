"""The registry, in PostgreSQL."""
