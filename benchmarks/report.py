"""Samples as Markdown tables and as a chart."""

from statistics import median

from benchmarks.workloads import WORKLOADS

UNITS = {"round trip": "round trip, µs", "steady": "p99 at 20,000/s, ms"}
COLOURS = {"bridge": "#0b6e4f", "Socket.IO": "#e0a030", "NATS": "#8896a6"}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def with_spread(samples):
    """The median, and half the range as a share of it."""
    return f"{figure(median(samples))} ±{(max(samples) - min(samples)) / 2 / median(samples):.0%}"


def table(samples, instances):
    rows = {name: by_relay for (name, count), by_relay in samples.items() if count == instances}
    relays = list(dict.fromkeys(relay for by_relay in rows.values() for relay in by_relay))
    title = "One instance" if instances == 1 else "Two instances"
    lines = [[f"{title}: CPU µs a message", *relays], ["---"] * (1 + len(relays))]
    for name in sorted(rows, key=[*WORKLOADS, *UNITS].index):
        cells = []
        for relay in relays:
            found = rows[name].get(relay)
            cells.append(with_spread(found) if found else "")
            if found and relay != "bridge" and "bridge" in relays:
                cells[-1] += f" (**{median(found) / median(rows[name]['bridge']):.2f}×**)"
        lines.append([UNITS.get(name, name), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(samples):
    """An SVG of messages for each CPU second, with each workload scaled to its own fastest."""
    shapes = []
    for column, instances in enumerate((1, 2)):
        left = 110 + 390 * column
        title = "One instance" if instances == 1 else "Two instances and Redis"
        shapes.append(f'<text x="{left}" y="44" font-weight="bold">{title}</text>')
        for row, name in enumerate(WORKLOADS):
            found = samples.get((name, instances), {})
            rates = {relay: 1e6 / median(found[relay]) for relay in COLOURS if relay in found}
            top = 56 + 50 * row
            if column == 0:
                shapes.append(f'<text x="10" y="{top + 18}">{name}</text>')
            for place, (relay, rate) in enumerate(rates.items()):
                width, y = 240 * rate / max(rates.values()), top + 14 * place
                bar = f'width="{width:.0f}" height="12" fill="{COLOURS[relay]}"'
                label = f"{rate / 1000:,.1f} {relay}"
                shapes.append(f'<rect x="{left}" y="{y}" {bar}/>')
                shapes.append(f'<text x="{left + width + 5:.0f}" y="{y + 10}">{label}</text>')
    height = 60 + 50 * len(WORKLOADS)
    heading = "Thousands of messages for each second of server CPU. Each group has its own scale."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="880" height="{height}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="10" y="20">{heading}</text>',
            *shapes,
            "</svg>\n",
        ]
    )
