"""Streams, as docs/streams.md specifies them."""
