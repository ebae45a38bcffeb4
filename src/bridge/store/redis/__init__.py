"""Leases, the bus, usage, login sessions and the data of `bridge admin`, in Redis."""
