"""Login sessions, which the bridge only reads."""

from collections.abc import Sequence
from typing import Protocol


class Sessions(Protocol):
    async def users(self, cookies: Sequence[str]) -> dict[str, str | None]:
        """Each cookie's user in lower case, or None if it is logged out or blocked.

        A cookie whose state is unknown is left out. Raises `StoreUnavailable` if all are.
        """
