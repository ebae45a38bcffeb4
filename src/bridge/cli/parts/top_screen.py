"""The screen of `bridge top`: fetches each instance's actor report, and shows one table."""

import heapq
import os
import re
import select
import ssl
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

import httpx
import msgspec
from msgspec.structs import asdict, replace
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from bridge.http.ops.actor_report import SORTS, Query, Report, Row
from bridge.server.fleet import is_on_this_host
from bridge.settings import KIB, MIB, Settings
from bridge.store.errors import network_failure

TIMEOUT = 3.0
STUCK_SECONDS = 1.0

_HEADINGS = dict(zip(SORTS, ("DEPTH", "BYTES", "OLDEST", "HIGH", "PROC", "REFUSED"), strict=True))
_SORT_KEYS = {sort[0]: sort for sort in SORTS}
_HELP = "sort: [d]epth [b]ytes [o]ldest [h]igh water [p]rocessed [r]efused    [q]uit"
_UUID, _SHORT_ID = 36, 8
_UNBOUNDED = 1000
_VERDICT_STYLES = {"serving": "", "serving with warnings": "yellow"}
_FINDING_STYLES = {"problem": "red", "warning": "yellow"}


class OpsPort(NamedTuple):
    url: httpx.URL
    name: str  # This is shown, so it leaves out any password.
    obstacle: str = ""  # Why it cannot be asked at all.

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read a URL, host:port, host or port. Raises `ValueError`."""
        text = re.sub(r"^:?(?=[0-9]+$)", "127.0.0.1:", text.strip())
        try:
            url = httpx.URL(text if "://" in text else f"http://{text}")
            if "://" not in text and not re.search(r":[0-9]+(/|$)", text):
                url = url.copy_with(port=Settings.ops_port)
        except httpx.InvalidURL:
            raise ValueError from None
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
            raise ValueError
        folder = re.sub(r"/(actors|metrics)?/?$", "", url.path)
        url = url.copy_with(path=f"{folder}/actors", query=None, fragment=None)
        return cls(url, url.netloc.decode() + folder)

    @classmethod
    def of_instance(cls, instance: str, ops_url: str) -> Self:
        """Another host's loopback address would lead to this host's instance, or to none."""
        port = cls.from_text(ops_url)
        with suppress(ValueError):
            if ip_address(port.url.host).is_loopback and not is_on_this_host(instance):
                obstacle = "listens only on its own host's loopback; set its BRIDGE_OPS_HOST"
                return cls(port.url, instance, obstacle)
        return port

    def ask(self, client: httpx.Client, query: Query) -> Report | str:
        """Return the instance's report, or a text that says why there is none."""
        if self.obstacle:
            return self.obstacle
        try:
            # An older instance refuses a parameter that it does not know, even a blank one.
            given = {name: value for name, value in asdict(query).items() if value}
            response = client.get(self.url, params=given)
            return msgspec.json.decode(response.content, type=Report)
        except (httpx.HTTPError, UnicodeError) as error:
            return str(network_failure("no answer", error))
        except msgspec.DecodeError:
            if response.status_code == 403:
                return "refused (403); over loopback, name it localhost or by its IP address"
            return f"not a bridge's operations port (HTTP {response.status_code})"


Answers = dict[OpsPort, Report | str]


def watch(ports: list[OpsPort], query: Query, interval: float | None) -> bool:
    """Without an interval or a terminal, print the table once. Return False if a port failed."""
    console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED, highlight=False)
    client = httpx.Client(timeout=TIMEOUT, trust_env=False, verify=ssl.create_default_context())
    with client, ThreadPoolExecutor(len(ports)) as pool:

        def ask_all() -> Answers:
            return dict(zip(ports, pool.map(lambda p: p.ask(client, query), ports), strict=True))

        if interval is None or not sys.stdout.isatty():
            answers = ask_all()
            console.print(_screen(answers, query, console.width, query.limit))
            return all(isinstance(answer, Report) for answer in answers.values())

        with (
            _keyboard() as next_key,
            Live(console=console, screen=True, auto_refresh=False) as live,
        ):
            while True:
                answers = ask_all()
                findings = sum(len(a.findings) for a in answers.values() if isinstance(a, Report))
                rows = min(query.limit, max(1, console.height - len(ports) - findings - 3))
                screen = _screen(answers, query, console.width, rows)
                live.update(Group(Text(_HELP, "dim", no_wrap=True), screen), refresh=True)
                if (key := next_key(interval)) == "q":
                    return True
                query = replace(query, sort=_SORT_KEYS.get(key, query.sort))


@contextmanager
def _keyboard() -> Iterator[Callable[[float], str]]:
    """Yield a function that waits up to the given seconds for a key."""
    keyboards = [0] if os.isatty(0) else []

    def next_key(seconds: float) -> str:
        is_pressed = select.select(keyboards, [], [], seconds)[0]
        return (os.read(0, 1).decode("latin-1").lower() or "q") if is_pressed else ""

    with ExitStack() as restore:
        for keyboard in keyboards:
            modes = termios.tcgetattr(keyboard)
            restore.callback(termios.tcsetattr, keyboard, termios.TCSADRAIN, modes)
            tty.setcbreak(keyboard)
        yield next_key


def _screen(answers: Answers, query: Query, width: int, most_rows: int) -> Group:
    is_several = len(answers) > 1
    has_workers = any(isinstance(each, Report) and each.workers > 1 for each in answers.values())
    states, rows = [], []
    for number, (port, answer) in enumerate(answers.items(), 1):
        name = f"{number}  {port.name}" if is_several else port.name
        if isinstance(answer, Report):
            states.append(_state_line(name, answer))
            states += [
                _plain(f"    {each.level}: {each.text}", _FINDING_STYLES.get(each.level, ""))
                for each in answer.findings
            ]
            rows += [(number, row) for row in answer.actors]
        else:
            states.append(_plain(f"{name}  {answer}", "red"))
    rows = heapq.nlargest(most_rows, rows, key=lambda pair: query.rank(pair[1]))

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ["#"] * is_several + ["KIND", "USER", "MACHINE"]:
        table.add_column(heading, no_wrap=True)
    for sort, heading in _HEADINGS.items():
        table.add_column(heading + "*" * (sort == query.sort), justify="right", no_wrap=True)
    if has_workers:
        table.add_column("WORKER", justify="right", no_wrap=True)
        width -= len(" WORKER")
    # A narrow terminal shortens the machine id, then the user id. `--user` accepts the short form.
    user = _UUID if width >= 105 else _SHORT_ID
    machine = _UUID if width >= 133 else _SHORT_ID
    for number, row in rows:
        ids = (row.user or "-")[:user], (row.machine_id or "-")[:machine]
        cells = [str(number)] * is_several + [row.kind, *ids, *_figures(row)]
        cells += [str(row.worker)] * has_workers
        table.add_row(*map(_plain, cells), style="red" if row.oldest_age >= STUCK_SECONDS else "")
    return Group(*states, "", table)


def _state_line(name: str, report: Report) -> Text:
    state = report.verdict or report.state
    troubles = {
        "workers": report.workers > 1 and report.workers,
        **{f"throttled by {why}": count for why, count in report.throttled_connections.items()},
        "suspended users": report.suspended_users,
        "silent links": report.silent_links,
        "gaps": report.link_gaps,
        "credit waits": report.credit_waits,
        "read pauses": sum(report.read_pauses.values()),
        "read buffers": report.read_buffer_bytes and _size(report.read_buffer_bytes),
        "REST 429s": report.rest_rate_limited,
    }
    facts = [f"connections: {report.connections}", f"actors: {report.matched}"]
    facts += [f"{label}: {count}" for label, count in troubles.items() if count]
    return _plain("  ".join([name, state, *facts]), _VERDICT_STYLES.get(state, "red"))


def _size(size: int) -> str:
    if size >= MIB:
        return f"{size / MIB:.1f}MiB"
    return f"{size / KIB:.1f}KiB" if size >= KIB else f"{size}B"


def _figures(row: Row) -> list[str]:
    return [
        str(row.depth),
        _size(row.bytes),
        f"{row.oldest_age:.1f}s" if row.depth else "-",
        *map(str, (row.high_water, row.processed, row.refused)),
    ]


def _plain(text: str, style: str = "") -> Text:
    """Keep markup and escape sequences in a response from reaching the terminal."""
    return Text("".join(char if char.isprintable() else "?" for char in text), style)
