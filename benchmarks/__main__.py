import argparse
from pathlib import Path

import uvloop

import benchmarks
from benchmarks import capacity, overload, report, streams, workers
from benchmarks.relays import RELAYS, BridgeRelay, UnlimitedOnCluster
from benchmarks.side_by_side import UNITS, compare
from benchmarks.workloads import WORKLOADS
from bridge.server.process import raise_file_limit

COMPARED = [*WORKLOADS, *UNITS]
PARTS = ["side by side", *COMPARED, "cluster", "workers", "streams", "overload", *capacity.PARTS]


async def print_lines(part):
    async for what, result in part():
        print(f"| {what} | {result} |", flush=True)


parser = argparse.ArgumentParser(prog="benchmarks/run", description=benchmarks.__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {PARTS}; by default all")
parser.add_argument("--rounds", type=int, default=6, help="turns for each relay")
parser.add_argument("--seconds", type=float, default=0.25, help="of each turn")
parser.add_argument("--instances", type=int, nargs="+", choices=[1, 2], default=[1, 2])
parser.add_argument("--relays", nargs="+", choices=[kind.NAME for kind in RELAYS])
parser.add_argument("--charts", type=Path, metavar="FOLDER", help="write the SVG charts there")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"unknown parts {sorted(unknown)}; choose from {PARTS}")
parts, turns = arguments.parts or PARTS, (arguments.rounds, arguments.seconds)

raise_file_limit()
relay_names, charts = arguments.relays or [kind.NAME for kind in RELAYS], {}
if compared := [name for name in COMPARED if name in parts or "side by side" in parts]:
    kinds = [kind for kind in RELAYS if kind.NAME in relay_names]
    samples = compare(kinds, compared, arguments.instances, *turns)
    for instances in arguments.instances:
        print(report.table(samples, instances), end="\n\n", flush=True)
    charts["performance.svg"] = report.chart(samples)
if "cluster" in parts:
    samples = compare(
        [BridgeRelay, UnlimitedOnCluster], ["tokens", "sparse", "stream"], [2], *turns
    )
    print(report.table(samples, 2), end="\n\n", flush=True)
if "workers" in parts:
    print(workers.table(*turns), end="\n\n", flush=True)
if "streams" in parts:
    print(streams.table(arguments.rounds), end="\n\n", flush=True)
if "overload" in parts:
    curves = overload.compare(relay_names, arguments.instances)
    charts["overload.svg"] = report.overload_chart(curves)
if arguments.charts:
    for name, chart in charts.items():
        (arguments.charts / name).write_text(chart, encoding="utf-8")
for name in parts:
    if name in capacity.PARTS:
        uvloop.run(print_lines(capacity.PARTS[name]))
