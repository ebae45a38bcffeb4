"""The names of our keys and channels. A user's keys share a hash tag; every key expires."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Keys:
    prefix: str

    def leases(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:leases"

    def usage(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:usage"

    def canary(self, instance: str) -> str:
        """A key that the instance keeps renewing. If it is missing, Redis has lost its data."""
        return f"{self.prefix}:canary:{instance}"

    def channel(self, instance: str) -> str:
        return f"{self.prefix}:instance:{instance}"
