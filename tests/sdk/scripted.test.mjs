// The TypeScript client against a scripted network, for what a real bridge does only by chance.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { Agent, Management } from "monkeycode-bridge-client";

const [ME, PEER] = [randomUUID(), randomUUID()];
const OPTIONS = {
  url: "https://example.com",
  cookie: "secret-cookie",
  machineId: ME,
  deviceName: "me",
  platform: "ios",
  log() {},
};

/** An agent that is online, and the bridge's end of its connection. */
async function wired(t, options) {
  const sent = [];
  let events;
  const give = (frame) => events.message(JSON.stringify(frame));
  const message = (fields) =>
    give({ message_id: randomUUID(), source: PEER, target: ME, payload: {}, ...fields });
  const line = {
    sent,
    message,
    show: (...endpoints) => give({ type: "directory.snapshot", endpoints }),
    refuse: (frame, error) => give({ type: "error", reply_to: frame.message_id, error }),
    respond: (frame, payload = {}) =>
      message({ type: "response", source: frame.target, reply_to: frame.message_id, payload }),
    async expect(method) {
      await sleep(0);
      assert.equal(sent[0]?.method, method);
      return sent.shift();
    },
  };
  const connect = (_url, _headers, given) => {
    events = given;
    setTimeout(() => {
      const heartbeat = { interval_ms: 30_000, timeout_ms: 10_000 };
      give({
        type: "welcome",
        protocol_version: 1,
        heartbeat,
        limits: { max_frame_bytes: 262_144 },
      });
      line.show({ machine_id: PEER, online: true });
    });
    return {
      send: (text) => sent.push(JSON.parse(text)),
      close: () => events.closed(1000),
      abort() {},
    };
  };
  const agent = new Agent({ ...OPTIONS, ...options, network: { connect } });
  t.after(() => agent.close());
  await agent.start();
  return { agent, line };
}

for (const isEndQueued of [true, false]) {
  test(`a reader outlasts a snapshot, and takes what a refusal overtook: ${isEndQueued}`, async (t) => {
    const { agent, line } = await wired(t);
    const items = agent.stream(PEER, "task.run");
    const first = items.next();
    const opening = await line.expect("agent.stream.open");
    const { stream } = opening.payload;
    const send = (name, fields) =>
      line.message({
        type: "event",
        method: `agent.stream.${name}`,
        payload: { stream, ...fields },
      });
    line.respond(opening, { stream_opened: stream });
    line.show();
    line.refuse(await line.expect("agent.stream.credit"), { code: "target_offline" });
    const flush = await line.expect("agent.stream.flush");
    send("data", { index: 0, items: [{}], spent: 1027, need: 1027, want: 1027 });
    line.respond(flush);
    const secondFlush = await line.expect("agent.stream.flush");
    assert.deepEqual((await first).value, {});
    if (isEndQueued) {
      send("end", { count: 1 });
      assert.ok((await items.next()).done);
    } else {
      line.respond(secondFlush);
      await assert.rejects(items.next(), { code: "target_offline", received: 1 });
    }
  });
}

for (const outcome of ["answer", "refusal", "silence"]) {
  test(`a closing producer asks whether its end has arrived: ${outcome}`, async (t) => {
    const { agent, line } = await wired(t);
    agent.onStream("nothing", async function* () {});
    const payload = { stream: "s", method: "nothing", payload: {}, credit: 0 };
    line.message({ type: "request", method: "agent.stream.open", payload });
    await line.expect(undefined);
    await line.expect("agent.stream.end");
    const closing = agent.close({ timeoutMs: outcome === "silence" ? 200 : 600_000 });
    if (outcome !== "silence") {
      while (line.sent.length < 2) await sleep(20);
      const flush = await line.expect("agent.stream.flush");
      assert.deepEqual(await line.expect("agent.stream.flush"), { ...flush, target: PEER });
      line.message({ type: "request", method: "agent.stream.flush" });
      assert.equal(line.sent.at(-1).payload.agent_error.code, "unknown_method");
      if (outcome === "answer") line.respond(flush);
      else line.refuse(flush, { code: "target_offline" });
    }
    assert.equal(await closing, true);
    assert.deepEqual(agent.discarded, {});
  });
}

test("a stream's frames count with their size in UTF-8 towards the next ping", async (t) => {
  const { agent, line } = await wired(t);
  agent.onStream("texts", async function* () {
    for (let n = 0; n < 200; n++) yield { text: "x é 电 😀".repeat((n * 7919) % 900) };
  });
  const payload = { stream: "s", method: "texts", payload: {}, credit: 2 ** 30 };
  line.message({ type: "request", method: "agent.stream.open", payload });
  while (!line.sent.some(({ method }) => method === "agent.stream.end")) await sleep(20);
  let bytes = 0;
  for (const frame of line.sent) {
    const isPing = frame.target === ME;
    assert.equal(isPing, bytes >= 32 * 1024);
    bytes = isPing ? 0 : bytes + Buffer.byteLength(JSON.stringify(frame));
  }
  await agent.close({ timeoutMs: 1 });
});

test("waiting messages have a limit for each source and one in all, and free their room", async (t) => {
  const { agent, line } = await wired(t);
  let handled = 0;
  let release;
  const released = new Promise((resolve) => {
    release = resolve;
  });
  agent.onRequest("wait", () =>
    released.then(() => {
      handled += 1;
    }),
  );
  const payload = { text: "x".repeat(256_000) }; // 65 of these fit in 16 MiB, and 261 in 64 MiB.
  const flood = (source) => {
    for (let n = 0; n < 70; n++) line.message({ type: "request", method: "wait", source, payload });
  };
  flood(PEER);
  assert.deepEqual(
    line.sent.map((each) => each.payload.agent_error.code),
    Array(5).fill("busy"),
  );
  for (let n = 0; n < 4; n++) flood(randomUUID());
  assert.equal(agent.discarded.handler_overrun, 350 - 261);
  release();
  await sleep(0);
  assert.equal(handled, 261);
  flood(PEER);
  await sleep(0);
  assert.equal(handled, 261 + 65);
});

test("nothing is sent for as long as rate_limited asks", async (t) => {
  const { agent, line } = await wired(t);
  const request = agent.request(PEER, "first");
  const frame = await line.expect("first");
  const began = performance.now();
  line.refuse(frame, { code: "rate_limited", retry_after_ms: 200 });
  await assert.rejects(request, { code: "rate_limited", retryAfterMs: 200 });
  await agent.send(PEER, "second");
  assert.ok(performance.now() - began >= 200);
  await line.expect("second");
});

test("printing an agent or a Management does not show the cookie", async (t) => {
  const { agent } = await wired(t);
  for (const each of [agent, new Management({ ...OPTIONS, network: {} })]) {
    assert.doesNotMatch(inspect(each, { depth: null }), /secret-cookie/);
  }
});

test("a backoff field that is undefined keeps its default", async () => {
  const warnings = [];
  const connect = (_url, _headers, events) => {
    setTimeout(events.failed, 0, "no network");
    return { abort() {} };
  };
  const log = (text) => warnings.push(text);
  const agent = new Agent({
    ...OPTIONS,
    network: { connect },
    log,
    backoff: { firstMs: undefined },
  });
  agent.subscribe(() => agent.close());
  await assert.rejects(agent.start(), { code: "closed" });
  assert.match(warnings[0], /trying again in (0\.[5-9]|1\.0) s/);
});

test("the log has no text of an error whose message was changed", async (t) => {
  const warnings = [];
  const { agent, line } = await wired(t, { log: (text) => warnings.push(text) });
  agent.onEvent("crash", ({ payload }) => {
    if (payload.isPlain) throw new TypeError(payload.text);
    const error = new Error(payload.text);
    error.message = `while saving: ${error.stack.length}`;
    throw error;
  });
  const text = "Meet me\n  at secret-place";
  for (const isPlain of [false, true])
    line.message({ type: "event", method: "crash", payload: { text, isPlain } });
  await sleep(0);
  assert.match(warnings[0], /threw Error/);
  assert.match(warnings[1], /threw TypeError\n +at .*scripted/);
  assert.doesNotMatch(warnings.join(), /secret-place/);
});

test("a log callback that throws or rejects disturbs nothing", async (t) => {
  let calls = 0;
  const fail = () => {
    calls++;
    throw new Error("the disk is full");
  };
  for (const log of [fail, async () => fail()]) {
    const { agent, line } = await wired(t, { log });
    agent.onRequest("crash", () => assert.fail());
    line.respond({ target: PEER, message_id: randomUUID() });
    line.message({ type: "request", method: "crash" });
    await sleep(0);
    assert.match(JSON.stringify(line.sent), /handler_failed/);
  }
  assert.equal(calls, 4);
});
