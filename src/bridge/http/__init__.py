"""The two ports: sockets and upgrades, the WebSocket transport, REST, and operations."""
