"""The bridge beside its peers, and at its limits. The method is in docs/performance.md."""
