"""Private servers, bridge processes and independent clients, for tests and benchmarks."""
