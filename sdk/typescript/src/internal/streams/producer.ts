/** The end of a stream that runs a handler, and sends its items as the reader's credit allows. */

import { RemoteError } from "../../errors.js";
import type { Failure, Incoming } from "../codec.js";
import { type Delivery, type Handlers, UNKNOWN_METHOD } from "../handlers.js";
import { stringifyObject, utf8Length } from "../json.js";
import { after, type Cancel, Notifier } from "../waiting.js";
import { FRAME_COST, isCount, KIB, Side, type Wire } from "./wire.js";

const GATHER_MS = 10;
const FULL_FRAME = 64 * KIB;
/** The handler is not asked for another item while this much waits. */
const MAX_WAITING = 512 * KIB;
/** A longer text in an error is cut, so that the last frame always fits. */
const MAX_ERROR_LENGTH = 8 * KIB;

export class Producer extends Side {
  private readonly waiting: { json: string; cost: number }[] = [];
  private waitingCost = 0;
  private readonly drained = new Notifier();
  private index = 0;
  private spent = 0;
  private reportedNeed = 0;
  private itemsSentAt = -Infinity;
  private cancelGathering: Cancel | undefined;
  /** It is set once the handler has ended. */
  private outcome: { error?: Failure } | undefined;
  private hasQueuedEnd = false;

  constructor(
    wire: Wire,
    id: string,
    private credit: number,
    private readonly request: Delivery,
  ) {
    super(wire, "producer", request.source, id);
  }

  /** The handler has ended, though its items may still wait. */
  get hasAllItems(): boolean {
    return this.outcome !== undefined;
  }

  async run(handlers: Handlers): Promise<void> {
    const handler = handlers.find(this.request);
    if (!handler) return this.finish(UNKNOWN_METHOD);
    try {
      for await (const item of handler(this.request) as AsyncIterable<unknown>) {
        if (this.isRunning) this.add(item);
        while (this.isRunning && this.waitingCost >= MAX_WAITING) await this.drained.next();
        if (!this.isRunning) break;
      }
      this.finish();
    } catch (error) {
      this.finish(handlers.failureOf(this.request, error));
    }
  }

  /** Sends `end` once the waiting items have been sent. */
  finish(error?: Failure): void {
    const cut = (text: string) => text.slice(0, MAX_ERROR_LENGTH);
    this.outcome = error ? { error: { code: cut(error.code), message: cut(error.message) } } : {};
    this.sendDue();
  }

  break(error: Failure): void {
    this.stop();
    this.send("abort", { error });
  }

  keepAlive(): void {
    if (!this.isSending) this.sendData(0);
  }

  protected onFrame(name: string, { payload: { credit } }: Incoming): void {
    if (name === "cancel") {
      this.stop();
    } else if (isCount(credit)) {
      this.credit = Math.max(this.credit, credit);
      this.sendDue();
    } else {
      this.break({ code: "protocol_violation", message: "the reader sent a malformed credit" });
    }
  }

  protected onWritten(): void {
    if (this.hasQueuedEnd) {
      this.wire.endSentAt.set(this.peer, performance.now());
      this.forget();
    } else {
      this.sendDue();
    }
  }

  private stop(): void {
    this.forget();
    this.cancelGathering?.();
    this.request.abort();
    this.drained.notify();
  }

  private add(item: unknown): void {
    const json = stringifyObject(item);
    const limit = this.wire.sender.limits.maxFrameBytes - FRAME_COST;
    const bytes = json ? utf8Length(json) : 0;
    if (!json || bytes > limit) {
      throw new RemoteError(
        "invalid_response",
        `an item must be a JSON object of at most ${limit} bytes`,
      );
    }
    this.waiting.push({ json, cost: bytes + 1 });
    this.waitingCost += bytes + 1;
    this.sendDue();
  }

  private get need(): number {
    const [next] = this.waiting;
    return next ? this.spent + FRAME_COST + next.cost : this.spent;
  }

  private sendDue(): void {
    if (this.isSending || !this.isRunning) return;
    if (!this.waiting.length) {
      if (!this.outcome) return;
      this.hasQueuedEnd = true;
      this.send("end", { count: this.index, ...this.outcome });
    } else if (this.need > this.credit) {
      if (this.need !== this.reportedNeed) this.sendData(0);
    } else if (!this.shouldGather()) {
      this.itemsSentAt = performance.now();
      this.sendData(this.countThatFits());
    }
  }

  /** Items that closely follow a frame wait a moment, so that they can share the next one. */
  private shouldGather(): boolean {
    if (this.outcome || this.waitingCost >= FULL_FRAME) return false;
    const remainingMs = this.itemsSentAt + GATHER_MS - performance.now();
    if (remainingMs <= 0) return false;
    this.cancelGathering ??= after(remainingMs, () => {
      this.cancelGathering = undefined;
      this.sendDue();
    });
    return true;
  }

  private countThatFits(): number {
    let room = Math.min(this.credit - this.spent, FULL_FRAME) - FRAME_COST;
    let count = 0;
    for (const { cost } of this.waiting) {
      room -= cost;
      if (room < 0) break;
      count += 1;
    }
    return Math.max(count, 1); // An item that is larger than a full frame goes alone.
  }

  private sendData(count: number): void {
    const items = this.waiting.splice(0, count);
    const cost = items.reduce((sum, item) => sum + item.cost, 0);
    const { index } = this;
    this.index += count;
    this.waitingCost -= cost;
    this.spent += count ? FRAME_COST + cost : 0;
    const { spent, need } = this;
    const want = spent + this.waitingCost + FRAME_COST * Math.ceil(this.waitingCost / FULL_FRAME);
    this.reportedNeed = need;
    this.drained.notify();
    const text = `[${items.map((item) => item.json).join()}]`;
    // Each item's cost includes the comma or bracket that follows it.
    this.send("data", { index, spent, need, want }, { text, bytes: count ? 1 + cost : 2 });
  }
}
