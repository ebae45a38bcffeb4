"""One socket: its states and deadlines, its inbound checks, and its send queue."""
