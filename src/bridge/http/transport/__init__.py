"""Sockets: accepting them, HTTP's limits, and the WebSocket protocol."""
