"""A bridge inside a test's own process, and messages for unit tests. See docs/testing.md."""

from bridge.testing.kit import Bridge, User
from bridge.testing.messages import make_message

__all__ = ["Bridge", "User", "make_message"]
