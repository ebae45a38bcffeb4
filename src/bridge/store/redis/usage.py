"""Usage in Redis."""

from collections.abc import Mapping
from itertools import chain

import msgspec

from bridge.store.redis.client import RedisClient, Script
from bridge.store.redis.keys import Keys

_SCRIPT = Script("usage.lua")
_decode_debts = msgspec.json.Decoder(dict[str, float]).decode


class RedisUsage:
    def __init__(self, client: RedisClient, keys: Keys) -> None:
        self._client = client
        self._keys = keys

    async def add(self, user: str, costs: Mapping[str, float], age: float) -> dict[str, float]:
        call = (self._keys.usage(user), age, *chain.from_iterable(costs.items()))
        (debts,) = await self._client.evaluate(_SCRIPT, [call])
        return _decode_debts(debts)
