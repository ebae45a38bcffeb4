"""The endpoint library and the management client."""
