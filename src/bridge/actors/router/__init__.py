"""The route table, and the count of what became of each message."""
