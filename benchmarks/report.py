"""Samples as Markdown tables and as a chart."""

from statistics import median

from benchmarks.side_by_side import UNITS
from benchmarks.workloads import WORKLOADS

COLOURS = {"bridge": "#0b6e4f", "Socket.IO": "#e0a030", "NATS": "#8896a6", "Bun": "#b0508a"}
TITLES = {1: "One instance", 2: "Two instances"}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def with_spread(samples):
    """The median, and half the range as a share of it."""
    return f"{figure(median(samples))} ±{(max(samples) - min(samples)) / 2 / median(samples):.0%}"


def with_ratio(samples, base):
    """`with_spread`, and the median of the ratios to `base` within each round."""
    ratio = median(sample / other for sample, other in zip(samples, base, strict=True))
    return f"{with_spread(samples)} (**{ratio:.2f}×**)"


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(samples, instances):
    rows = {name: by_relay for (name, count), by_relay in samples.items() if count == instances}
    relays = list(dict.fromkeys(relay for by_relay in rows.values() for relay in by_relay))
    lines = []
    for name in sorted(rows, key=[*WORKLOADS, *UNITS].index):
        base = rows[name].get("bridge")
        cells = [
            with_ratio(found, base) if base and found is not base else with_spread(found)
            for found in map(rows[name].get, relays)
        ]
        lines.append([UNITS.get(name, name), *cells])
    return markdown([f"{TITLES[instances]}: CPU µs a message", *relays], lines)


def chart(samples):
    """An SVG of messages for each CPU second, with each workload scaled to its own fastest."""
    shapes = []
    for column, instances in enumerate((1, 2)):
        left = 110 + 390 * column
        shapes.append(f'<text x="{left}" y="44" font-weight="bold">{TITLES[instances]}</text>')
        for row, name in enumerate(WORKLOADS):
            found = samples.get((name, instances), {})
            rates = {relay: 1e6 / median(found[relay]) for relay in COLOURS if relay in found}
            top = 56 + 64 * row
            if column == 0:
                shapes.append(f'<text x="10" y="{top + 18}">{name}</text>')
            for place, (relay, rate) in enumerate(rates.items()):
                width, y = 240 * rate / max(rates.values()), top + 14 * place
                bar = f'width="{width:.0f}" height="12" fill="{COLOURS[relay]}"'
                label = f"{rate / 1000:,.1f} {relay}"
                shapes.append(f'<rect x="{left}" y="{y}" {bar}/>')
                shapes.append(f'<text x="{left + width + 5:.0f}" y="{y + 10}">{label}</text>')
    heading = "Thousands of messages for each second of server CPU. Each group has its own scale."
    return _svg(heading, shapes, height=60 + 64 * len(WORKLOADS))


def overload_chart(curves):
    """An SVG of delivered against offered load, with a panel for each load and fleet size."""
    shapes, width, height = [], 330, 170
    for place, ((name, instances), by_relay) in enumerate(curves.items()):
        left, bottom = 70 + 430 * (place % 2), 230 + 240 * (place // 2)
        points = [point for curve in by_relay.values() for point in curve]
        right, top = max(p.offered for p in points), max(p.delivered for p in points)
        title = f"{name.capitalize()}, {TITLES[instances].lower()}"
        shapes += [
            f'<text x="{left}" y="{bottom - height - 14}" font-weight="bold">{title}</text>',
            f'<path d="M{left} {bottom - height}v{height}h{width}" fill="none" stroke="#444"/>',
            f'<text x="{left - 5}" y="{bottom - height + 4}" text-anchor="end">{top:,.0f}</text>',
            f'<text x="{left - 5}" y="{bottom + 14}" text-anchor="end">0</text>',
            f'<text x="{left + width}" y="{bottom + 14}" text-anchor="end">{right:,.0f}</text>',
        ]
        for relay, curve in by_relay.items():
            colour = COLOURS[relay]
            spots = [
                (
                    round(left + width * p.offered / right),
                    round(bottom - height * p.delivered / top),
                )
                for p in curve
            ]
            line = " ".join(f"{x},{y}" for x, y in spots)
            shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
            for (x, y), point in zip(spots, curve, strict=True):
                fill = "white" if point.closed else colour
                shapes.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{fill}" stroke="{colour}"/>')
            x, y = spots[-1]
            shapes.append(f'<text x="{x - 6}" y="{y - 7}" text-anchor="end">{relay}</text>')
    heading = (
        "Messages delivered a second (up) against messages offered a second (across)."
        " A hollow point means that connections were closed."
    )
    return _svg(heading, shapes, height=20 + 240 * -(-len(curves) // 2))


def _svg(heading, shapes, height):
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
