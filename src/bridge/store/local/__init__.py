"""The stores of `bridge dev`: one SQLite file, and memory."""
