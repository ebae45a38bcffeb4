"""Where the operations port gets its figures: from its own process, or from a pool of workers."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from prometheus_client.core import Metric

from bridge.actors.supervisor import Supervisor
from bridge.http.ops.actor_report import Query, Report, build_report
from bridge.http.ops.prometheus import as_text, read_counts, read_gauges
from bridge.http.ops.verdict import with_verdict
from bridge.http.ops.vitals import Monitor
from bridge.http.transport.tls_transport import Certificate


class Source(Protocol):
    async def scrape(self) -> bytes: ...

    async def report(self, query: Query) -> Report: ...


@dataclass
class OwnProcess:
    supervisor: Supervisor
    tls: Certificate | None

    def __post_init__(self) -> None:
        self._monitor = Monitor(self.supervisor)

    async def gauges(self) -> list[Metric]:
        return await read_gauges(self.supervisor, self.tls)

    async def scrape(self) -> bytes:
        text = as_text(await self.gauges())
        await asyncio.sleep(0)  # Formatting takes milliseconds, so messages are routed halfway.
        return text + as_text(read_counts())

    async def report(self, query: Query) -> Report:
        return with_verdict(await build_report(self.supervisor, self._monitor, query))
