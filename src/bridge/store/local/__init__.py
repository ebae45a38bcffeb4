"""The stores of `bridge dev` and `bridge.testing`: one SQLite file, and memory."""
