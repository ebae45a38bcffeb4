// Polls the instance, keeps the view in the URL, and says so when the figures are old.

import { showCounters, showGap } from "./charts.js";
import { readCounters } from "./counters.js";
import { $, ago } from "./format.js";
import { showActors, showHealth, showVerdict } from "./report.js";

const POLL_SECONDS = 1;
// A frozen worker delays each answer by 2 s.
const STALE_SECONDS = 5;
const DEFAULT_SORT = "depth";

const now = () => Date.now() / 1000;
const sortButtons = [...document.querySelectorAll("th button")];
let answeredAt = null;
let isPaused = false; // From when the tab is hidden until its next request has ended.

// The view. The instance filters and sorts, since it sends only the first rows.

function view() {
  const sort = $("[aria-sort] button").value;
  const all = {
    id: $("#id").value,
    kind: $("#kind").value,
    sort: sort === DEFAULT_SORT ? "" : sort,
  };
  return `${new URLSearchParams(Object.entries(all).filter(([, value]) => value))}`;
}

function sortBy(button) {
  $("[aria-sort]").removeAttribute("aria-sort");
  button.parentElement.setAttribute("aria-sort", "descending");
}

function restoreView() {
  const given = new URLSearchParams(location.search);
  const choice = (name) => given.get(name)?.trim().toLowerCase();
  $("#id").value = given.get("id") ?? given.get("user") ?? "";
  $("#kind").value = [...$("#kind").options].find((o) => o.value === choice("kind"))?.value ?? "";
  sortBy(sortButtons.find((button) => button.value === choice("sort")) ?? sortButtons[0]);
}

async function changeView() {
  const query = view();
  history.replaceState(null, "", query ? `?${query}` : location.pathname);
  // A failure here is left to the next poll, which shows it.
  const answer = await readReport(query).catch(() => null);
  if (answer && query === view()) showActors(...answer);
}

// Polling.

async function read(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(STALE_SECONDS * 1000) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`, { cause: response });
  return response;
}

// Gives the report and, if the filter was refused, why. The verdict must not depend on the filter.
async function readReport(query) {
  try {
    return [await (await read(`actors?${query}`)).json()];
  } catch (error) {
    if (!(query && error.cause instanceof Response)) throw error;
    const refusal = await error.cause.json().catch(() => ({ error: error.message }));
    return [await (await read("actors?limit=1")).json(), refusal.error];
  }
}

async function readMetrics() {
  return readCounters(await (await read("metrics")).text(), now());
}

function showStale(verdict) {
  const text = answeredAt
    ? `The last answer came ${ago(now() - answeredAt)}. Everything below is from then`
    : "The instance has not answered yet";
  document.body.classList.add("stale");
  showVerdict(verdict, [{ level: "problem", text }], []);
  showGap(now());
}

async function update() {
  const query = view();
  try {
    const [counters, answer] = await Promise.all([readMetrics(), readReport(query)]);
    showCounters(counters);
    showHealth(answer[0]);
    if (query === view()) showActors(...answer);
    answeredAt = now();
    document.body.classList.remove("stale");
  } catch {
    showStale("not answering");
  }
}

// A request may hang, and a hidden tab makes none, so age alone also makes the figures old.
function checkAge() {
  if (answeredAt && now() - answeredAt > STALE_SECONDS) {
    showStale(isPaused ? "paused" : "not answering");
  }
}

async function poll() {
  const isHidden = document.hidden;
  if (!isHidden) await update();
  isPaused = isHidden;
  setTimeout(poll, POLL_SECONDS * 1000);
}

$("form").oninput = changeView;
$("form").onsubmit = (event) => event.preventDefault();
for (const button of sortButtons) {
  button.onclick = () => {
    sortBy(button);
    changeView();
  };
}
restoreView();
setInterval(checkAge, POLL_SECONDS * 1000);
poll();
