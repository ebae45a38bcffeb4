// Reads the text of /metrics, and names each kind of error and close in it.

const CLOSES = {
  peer: "by the endpoint",
  lost: "1006 link lost",
  1002: "1002 protocol error",
  1003: "1003 binary frame",
  1007: "1007 invalid UTF-8",
  1008: "1008 policy violation",
  1009: "1009 frame too large",
  1011: "1011 no pong, or a crash",
  1012: "1012 restarting",
  1013: "1013 try again later",
  4001: "4001 replaced",
  4002: "4002 revoked",
  4003: "4003 session ended",
};
const ORDINARY_CLOSES = ["peer", "lost", "1012", "4001", "4002", "4003"];
const STORES = { postgres: "PostgreSQL", redis: "Redis", sessions: "session Redis" };

// By metric. Each gives the name of a series, or nothing for a success.
const NAMES = {
  messages_total: ({ result }) =>
    !["delivered", "forwarded"].includes(result) && `Message: ${result}`,
  upgrades_total: ({ status }) => status !== "101" && `Upgrade refused: ${status}`,
  handshakes_total: ({ outcome }) => outcome !== "welcomed" && `Hello: ${outcome}`,
  closes_total: ({ code }) => `Close: ${CLOSES[code] ?? code}`,
  store_errors_total: ({ store }) => `Store call failed: ${STORES[store] ?? store}`,
  actor_crashes_total: ({ kind }) => `Actor crashed: ${kind}`,
  task_crashes_total: ({ task }) => `Task crashed: ${task}`,
};

// Each refused hello is also a close, and so is not added to the errors twice.
const addsToErrors = ({ name, labels }) =>
  name === "closes_total" ? !ORDINARY_CLOSES.includes(labels.code) : name !== "handshakes_total";

function parse(text) {
  const lines = [...text.matchAll(/^bridge_(\w+)(?:\{(.*)\})? (\S+)$/gm)];
  return lines.map(([, name, labels = "", value]) => ({
    name,
    labels: Object.fromEntries([...labels.matchAll(/(\w+)="(.*?)"/g)].map((pair) => pair.slice(1))),
    value: Number(value),
  }));
}

export function readCounters(text, time) {
  const series = parse(text);
  const sum = (name, isWanted = () => true) =>
    series.reduce(
      (all, one) => all + (one.name === name && isWanted(one.labels) ? one.value : 0),
      0,
    );
  const named = new Map();
  let errors = 0;
  for (const one of series) {
    const name = NAMES[one.name]?.(one.labels);
    if (!name) continue;
    named.set(name, (named.get(name) ?? 0) + one.value);
    if (addsToErrors(one)) errors += one.value;
  }
  return {
    time,
    named,
    errors,
    started: sum("process_start_time_seconds"),
    delivered: sum("messages_total", ({ result }) => result === "delivered"),
    lag: sum("event_loop_lag_seconds_sum"),
    timers: sum("event_loop_lag_seconds_count"),
    suspended: sum("suspended_users"),
    gaps: sum("link_gaps_total"),
    waits: sum("credit_waits_total"),
    overload: sum("throttled_connections", ({ reason }) => reason === "overload"),
    buffers: sum("read_buffer_bytes"),
    rest: sum("rest_rate_limited_total"),
  };
}
