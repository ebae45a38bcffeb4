"""The operations port: metrics, the report on actors, and the live page."""
