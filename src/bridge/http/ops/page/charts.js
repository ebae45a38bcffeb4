// The charts and the table of rates. Both come from successive readings of the counters.

import { $, number, setText } from "./format.js";
import { showRows } from "./rows.js";

const WINDOW_SECONDS = 120;
const RATE_SECONDS = 10;
// Readings further apart than this, as around a hidden tab or a laptop's sleep, are not joined.
const GAP_SECONDS = 6;

const rate = (counter) => (grew) => grew(counter) / grew("time");
const CHARTS = {
  throughput: { unit: "/s", value: rate("delivered") },
  errors: { unit: "/s", value: rate("errors") },
  lag: { unit: " ms", value: (grew) => (1000 * grew("lag")) / (grew("timers") || 1) },
  suspended: { unit: "", value: (_, latest) => latest.suspended },
  gaps: { unit: "/s", value: rate("gaps") },
  credit: { unit: "/s", value: rate("waits") },
  overload: { unit: "", value: (_, latest) => latest.overload },
  buffers: { unit: " MiB", value: (_, latest) => latest.buffers / 2 ** 20 },
  rest: { unit: "/s", value: rate("rest") },
};

let points = []; // Each has a `time`, and `values` by chart unless there was no reading.
let readings = []; // The last few, with no gap between them.

function draw(now, values) {
  points = [...points.filter(({ time }) => now - time <= WINDOW_SECONDS), { time: now, values }];
  for (const [name, { unit }] of Object.entries(CHARTS)) {
    const peak = Math.max(0, ...points.map((point) => point.values?.[name] ?? 0));
    const steps = points.map((point, at) => {
      if (!point.values) return "";
      const x = WINDOW_SECONDS - (now - point.time);
      const y = 98 - (96 * point.values[name]) / Math.max(peak, 1);
      return `${points[at - 1]?.values ? "L" : "M"}${x.toFixed(1)},${y.toFixed(1)}`;
    });
    $(`#${name} path`).setAttribute("d", steps.join(""));
    $(`#${name}`).classList.toggle("raised", peak > 0);
    setText($(`#${name} output`), values ? number(values[name]) + unit : "–");
    setText($(`#${name} small span`), `peak ${number(peak)}${unit}`);
  }
}

function showRates(first, latest) {
  const seconds = latest.time - first.time;
  const rows = [...latest.named]
    .filter(([, total]) => total)
    .map(([name, total]) => {
      const grew = total - (first.named.get(name) ?? 0);
      const figure = seconds ? `${number(grew / seconds)}/s` : "–";
      const cells = [{ text: name }, { figure }, { figure: number(total) }];
      return { key: name, style: grew ? "" : "quiet", cells };
    });
  showRows($("#rates"), rows);
}

export function showCounters(latest) {
  const previous = readings.at(-1);
  const grew = (counter) => latest[counter] - previous[counter];
  // A restart begins the counters again.
  if (previous?.started === latest.started && grew("time") > 0 && grew("time") <= GAP_SECONDS) {
    const values = Object.entries(CHARTS).map(([name, chart]) => [name, chart.value(grew, latest)]);
    draw(latest.time, Object.fromEntries(values));
  } else {
    showGap(latest.time);
  }
  readings = [...readings.filter(({ time }) => latest.time - time <= RATE_SECONDS), latest];
  showRates(readings[0], latest);
}

export function showGap(now) {
  if (readings.length) showRates(readings.at(-1), readings.at(-1));
  readings = [];
  draw(now, null);
}
