// Shows the answer of /actors: the verdict, the incidents and the mailboxes.

import { $, age, ago, number, setText, size } from "./format.js";
import { showRows } from "./rows.js";

const STUCK_SECONDS = 1;
const VERDICT_STYLES = { serving: "serving", "serving with warnings": "warning" };
const EVENTS = {
  "upgrade.refused": "Upgrade refused",
  "hello.refused": "Hello refused",
  "connection.closed": "Closed",
  "worker.ended": "Worker lost",
};

export function showVerdict(verdict, findings, facts) {
  setText($("#state"), verdict);
  $("#state").className = VERDICT_STYLES[verdict] ?? "";
  setText($("#facts"), [location.host, ...facts].join(" · "));
  const list = $("#findings");
  while (list.children.length > findings.length) list.lastChild.remove();
  findings.forEach(({ level, text }, at) => {
    const item = list.children[at] ?? list.appendChild(document.createElement("li"));
    item.className = level;
    setText(item, text);
  });
}

export function showHealth(report) {
  const limit = report.vitals.connections_limit;
  const facts = [`connections: ${number(report.connections)} of ${number(limit)}`];
  if (report.workers > 1) facts.push(`workers: ${report.workers}`);
  if (report.suspended_users) facts.push(`suspended users: ${number(report.suspended_users)}`);
  if (report.silent_links) facts.push(`silent links: ${number(report.silent_links)}`);
  for (const [reason, count] of Object.entries(report.throttled_connections)) {
    if (count) facts.push(`throttled by ${reason}: ${number(count)}`);
  }
  showVerdict(report.verdict, report.findings, facts);
  showRows($("#incidents"), report.incidents.flatMap(incidentRows));
}

// One row for each endpoint that it names. The first also says what happened, and how often.
function incidentRows(incident) {
  const { event, code, reason, count, endpoints } = incident;
  const what = `${EVENTS[event] ?? event}${code ? ` with ${code}` : ""}${reason && `: ${reason}`}`;
  return (endpoints.length ? endpoints : [{}]).map((endpoint, at) => ({
    key: [event, reason, endpoint.user, endpoint.machine_id].join(),
    style: `${at ? "also" : ""} ${incident.recent ? "" : "quiet"}`,
    cells: [
      { text: at ? "" : what },
      { ids: [endpoint.user, endpoint.machine_id] },
      { figure: ago(at ? endpoint.age : incident.age) },
      { label: "count", figure: at ? "" : number(count) },
    ],
  }));
}

const actorRow = (actor) => ({
  key: [actor.kind, actor.user, actor.machine_id, actor.worker].join(),
  style: actor.oldest_age >= STUCK_SECONDS ? "stuck" : "",
  cells: [
    { text: actor.kind },
    { label: "user", ids: [actor.user] },
    { label: "machine", ids: [actor.machine_id] },
    { label: "depth", figure: number(actor.depth) },
    { label: "bytes", figure: size(actor.bytes) },
    { label: "oldest", figure: actor.depth ? age(actor.oldest_age) : "–" },
    { label: "high water", figure: number(actor.high_water) },
    { label: "processed", figure: number(actor.processed) },
    { label: "refused", figure: number(actor.refused) },
    { label: "worker", figure: `${actor.worker}` },
  ],
});

// `mistake` says why the filter was refused.
export function showActors(report, mistake) {
  showRows($("#actors"), mistake ? [] : report.actors.map(actorRow));
  $("#actors").classList.toggle("workers", report.workers > 1);
  setText($("#note"), mistake ?? `${report.actors.length} of ${number(report.matched)} actors`);
}
