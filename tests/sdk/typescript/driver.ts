// Carries out the steps of a scenario with the TypeScript client. driver.py is its twin.
import { once } from "node:events";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import {
  Agent,
  type AgentOptions,
  BridgeError,
  Management,
  RemoteError,
  reactNativeNetwork,
  rendererNetwork,
} from "monkeycode-bridge-client";
import { nodeOptions } from "monkeycode-bridge-client/node";
import { pageGlobals } from "./page.js";
import { becomeHermes, phoneGlobals } from "./phone.js";

interface Step {
  id: number;
  who: string;
  do: Exclude<keyof Actor, "agent" | "api">;
  url: string;
  public_url: string;
  cookie: string;
  machine_id: string;
  name: string;
  client_version?: string;
  fail_fast?: boolean;
  backoff: number;
  os?: "ios" | "android";
  page?: string;
  to: string;
  method: string;
  payload?: object;
  message_id?: string;
  timeout?: number;
  count: number;
  size?: number;
  take?: number;
  pause?: boolean;
  call: "show";
  arguments?: [string];
}

const isPhone = process.argv[2] === "phone";
if (isPhone) becomeHermes();

const range = (count: number) => Array.from({ length: count }, (_, n) => n);
const padded = (n: number, size = 0) => ({ n, pad: "x".repeat(size) });

function optionsOf(step: Step): AgentOptions {
  const options = {
    ...nodeOptions("driver"),
    url: step.url,
    cookie: step.cookie,
    machineId: step.machine_id,
    deviceName: step.name,
    clientVersion: step.client_version,
    failFast: step.fail_fast,
    backoff: { firstMs: step.backoff * 1000 },
  };
  if (step.page) {
    return {
      ...options,
      cookie: undefined,
      network: rendererNetwork(pageGlobals(step.page, step.cookie)),
    };
  }
  if (!isPhone) return options;
  const platform = step.os ?? "ios";
  const network = reactNativeNetwork(phoneGlobals(platform, step.url));
  return { ...options, url: step.public_url, platform, network };
}

/** For each agent, what aborts its latest call. */
const controllers = new Map<string, AbortController>();

function callOptions({ who, timeout, message_id }: Step) {
  const controller = new AbortController();
  controllers.set(who, controller);
  return { timeoutMs: timeout && timeout * 1000, messageId: message_id, signal: controller.signal };
}

class Actor {
  readonly agent: Agent;
  readonly api: Management;
  readonly #seen = {
    notes: [] as number[],
    refused: [] as string[],
    reasons: [] as string[],
    states: [] as string[],
    hanging: 0,
    produced: 0,
    finished: 0,
  };
  #items: number[] = [];
  #resume = () => {};

  constructor(step: Step) {
    const agent = new Agent(optionsOf(step));
    const seen = this.#seen;
    this.agent = agent;
    this.api = new Management(optionsOf(step));
    agent.subscribe(() => agent.reason && seen.reasons.push(agent.reason.message));
    agent.onRequest("echo", ({ payload }) => payload);
    agent.onRequest("source", ({ source, messageId }) => ({ source, message_id: messageId }));
    agent.onRequest("ask.back", ({ source, payload }) => agent.request(source, "echo", payload));
    agent.onRequest("list", () => [1]);
    agent.onRequest("fail", () => Promise.reject(new RemoteError("no_such_task", "it has ended")));
    agent.onRequest("crash", ({ payload }) => Promise.reject(new Error(JSON.stringify(payload))));
    agent.onRequest("hang", async ({ signal }) => {
      seen.hanging += 1;
      await once(signal, "abort");
      throw new Error("stopped");
    });
    agent.onEvent<{ n: number }>("note", async ({ payload: { n } }) => {
      if (n % 50 === 0) await sleep(5); // A later event would overtake this one if it could.
      if (n < 0) throw new Error("a bad note");
      seen.notes.push(n);
    });
    agent.onStream<{ count: number; size?: number; ending?: string }>(
      "count",
      async function* ({ payload, signal }) {
        try {
          for (let n = 0; n < payload.count; n++) {
            seen.produced += 1;
            yield padded(n, payload.size);
          }
          if (payload.ending === "fail") throw new RemoteError("disk_full", "no room");
          if (payload.ending === "crash") throw new Error(JSON.stringify(payload));
          if (payload.ending === "hang") await once(signal, "abort");
        } finally {
          seen.finished += 1;
        }
      },
    );
  }

  start = (step: Step) => this.agent.start(callOptions(step));
  leave = () => this.agent.close().then(() => null);
  close = () => this.agent.close();
  serve = () => this.agent.serveForever();
  foreground = () => this.agent.foreground();
  abort = ({ who }: Step) => controllers.get(who)?.abort();
  resume = () => this.#resume();
  set_cookie = ({ cookie }: Step) => this.agent.setCookie(cookie);
  on_refused = () => this.agent.onRefused(({ code }) => this.#seen.refused.push(code));
  find = ({ name }: Step) => snakeCase(this.agent.find(name));
  manage = async (step: Step) =>
    snakeCase(await this.api[step.call](...(step.arguments ?? ([] as never))));
  request = (step: Step) =>
    this.agent.request(step.to, step.method, step.payload, callOptions(step));
  send = (step: Step) => this.agent.send(step.to, step.method, step.payload, callOptions(step));

  async requests({ to, count, size }: Step) {
    const calls = range(count).map((n) => this.agent.request(to, "echo", padded(n, size)));
    return (await Promise.all(calls)).map(({ n }) => n);
  }

  async notes({ to, count, size }: Step) {
    for (const n of range(count)) await this.agent.send(to, "note", padded(n, size));
  }

  async stream(step: Step) {
    const items: number[] = [];
    this.#items = items;
    for await (const { n } of this.agent.stream<{ n: number }>(
      step.to,
      step.method,
      step.payload,
      callOptions(step),
    )) {
      items.push(n);
      if (items.length === step.take) break;
      if (step.pause && n === 0) {
        await new Promise<void>((resolve) => {
          this.#resume = resolve;
        });
      }
    }
    return items;
  }

  streams = (step: Step) => Promise.all(range(step.count).map(() => this.stream(step)));

  async watch() {
    for await (const state of this.agent.changes()) {
      if (this.#seen.states.at(-1) !== state) this.#seen.states.push(state);
    }
  }

  look() {
    const { state, reason, connections, directory, discarded } = this.agent;
    const endpoints = Object.fromEntries(
      directory.map((each) => [each.deviceName, snakeCase(each)]),
    );
    const why = reason && describe(reason);
    return {
      ...this.#seen,
      items: this.#items,
      state,
      reason: why,
      connections,
      endpoints,
      listed: directory.length,
      discarded,
      refusals: discarded.refused_by_bridge ?? 0,
    };
  }
}

function snakeCase(value: object): object {
  if (Array.isArray(value)) return value.map(snakeCase);
  const rename = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
  return Object.fromEntries(Object.entries(value).map(([name, each]) => [rename(name), each]));
}

function describe(error: Error): object {
  const { retryAfterMs = 0 } = error as { retryAfterMs?: number };
  const facts = error instanceof BridgeError ? snakeCase(error) : {};
  return { ...facts, type: error.name, message: error.message, retry_after: retryAfterMs / 1000 };
}

const actors = new Map<string, Actor>();

async function perform(step: Step): Promise<unknown> {
  const actor = actors.get(step.who) ?? new Actor(step);
  actors.set(step.who, actor);
  return actor[step.do](step);
}

for await (const line of createInterface({ input: process.stdin })) {
  const step: Step = JSON.parse(line);
  const answer = (outcome: object) => console.log(JSON.stringify({ id: step.id, ...outcome }));
  perform(step).then(
    (gives) => answer({ gives: gives ?? null }),
    (error) => answer({ raises: describe(error) }),
  );
}
