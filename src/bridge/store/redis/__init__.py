"""Leases, the bus, usage and login sessions, in Redis."""
