/** Gives each frame of a stream to its reader or producer. docs/streams.md is the specification. */

import type { Endpoint } from "../../types.js";
import { type Failure, failurePayload, type Incoming } from "../codec.js";
import { Delivery, type Handlers, UNKNOWN_METHOD } from "../handlers.js";
import { isObject } from "../json.js";
import { isMethod, STREAM_PREFIX } from "../rules.js";
import type { Sender } from "../sender.js";
import { nextTurn } from "../waiting.js";
import { flushEnds } from "./flush.js";
import { Producer } from "./producer.js";
import { Readers } from "./readers.js";
import { isCount, keyOf, Wire } from "./wire.js";

const PRODUCERS_PER_PEER = 64;
const PRODUCERS = 256;

const BUSY = { code: "busy", message: "too many streams are running; this one did not run" };
const CLOSED = { code: "closed", message: "the agent was closed" };
const MALFORMED = { code: "invalid_request", message: "the opening of the stream is malformed" };
const UNKNOWN_STREAM = {
  code: "unknown_stream",
  message: "the producer no longer knows the stream",
};

/** Which of our ends each event is for. */
const RECEIVERS = new Map<string, "reader" | "producer">([
  ["data", "reader"],
  ["end", "reader"],
  ["abort", "reader"],
  ["credit", "producer"],
  ["cancel", "producer"],
]);

export class Streams {
  readonly readers: Readers;
  private readonly wire: Wire;
  private isClosed = false;

  constructor(
    sender: Sender,
    private readonly handlers: Handlers,
  ) {
    this.wire = new Wire(sender);
    this.readers = new Readers(this.wire);
  }

  receive(frame: Incoming): void {
    const name = frame.method.slice(STREAM_PREFIX.length);
    if (frame.type === "request") {
      if (name === "open") this.produce(frame);
      else this.wire.respond(frame, failurePayload(UNKNOWN_METHOD));
      return;
    }
    const { stream } = frame.payload;
    const role = RECEIVERS.get(name);
    if (!role || !isStreamId(stream)) return;
    const side = this.wire.sides.get(keyOf(role, frame.source, stream));
    if (side) side.receive(name, frame);
    else if (name === "data") this.wire.offer(frame.source, "cancel", { stream });
    else if (name === "credit")
      this.wire.offer(frame.source, "abort", { stream, error: UNKNOWN_STREAM });
  }

  /** Returns false if the refused message was no part of a stream. */
  refuse(messageId: string, { code, message }: Failure): boolean {
    const owner = this.wire.owners.get(messageId);
    if (owner) this.wire.sides.get(owner)?.onRefused({ code, message });
    return owner !== undefined;
  }

  /**
   * Tests each stream whose peer's entry changed. The bridge refuses the frame if it has gone.
   * The snapshot itself proves nothing, since it may be older than the stream.
   */
  onSnapshot(before: readonly Endpoint[], now: readonly Endpoint[]): void {
    for (const side of this.wire.sides.values()) {
      const [was, is] = [before, now].map((all) =>
        all.find((each) => each.machineId === side.peer),
      );
      if (JSON.stringify(was) !== JSON.stringify(is)) side.keepAlive();
    }
  }

  tick(): void {
    for (const side of this.wire.sides.values()) side.tick();
  }

  breakAll(failure: Failure): void {
    for (const side of this.wire.sides.values()) side.break(failure);
  }

  /** Breaks every stream, but gives those whose handler has ended time to deliver the rest. */
  async close(patienceMs: number): Promise<void> {
    const { sides, sideEnded } = this.wire;
    const deadline = performance.now() + patienceMs;
    this.isClosed = true;
    await nextTurn(); // A handler may have started this close just before it returned.
    for (const side of sides.values()) {
      if (!(side instanceof Producer && side.hasAllItems)) side.break(CLOSED);
    }
    while (sides.size && performance.now() < deadline) {
      await sideEnded.next(undefined, deadline - performance.now());
    }
    await flushEnds(this.wire, deadline);
    this.breakAll(CLOSED);
  }

  private produce(open: Incoming): void {
    const { stream, method, payload, credit } = open.payload;
    const isValid = isStreamId(stream) && isMethod(method) && isObject(payload) && isCount(credit);
    if (!isValid || this.wire.sides.has(keyOf("producer", open.source, stream))) {
      this.wire.respond(open, failurePayload(MALFORMED));
      return;
    }
    const running = [...this.wire.sides.values()].filter((side) => side instanceof Producer);
    const forPeer = running.filter((side) => side.peer === open.source);
    const request = new Delivery({ ...open, type: "stream", method: method as string, payload });
    const producer = new Producer(this.wire, stream, credit, request);
    this.wire.respond(open, { stream_opened: stream }, producer.key);
    if (this.isClosed) producer.break(CLOSED);
    else if (running.length >= PRODUCERS || forPeer.length >= PRODUCERS_PER_PEER)
      producer.finish(BUSY);
    else void producer.run(this.handlers);
  }
}

function isStreamId(value: unknown): value is string {
  return typeof value === "string" && value !== "" && [...value].length <= 64;
}
