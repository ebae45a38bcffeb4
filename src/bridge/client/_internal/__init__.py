"""The private parts of the client library."""
