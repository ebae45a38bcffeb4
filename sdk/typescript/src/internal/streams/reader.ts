/** The end of a stream that checks the frames that arrive, and hands their items to the program. */

import { OutcomeUnknown, RemoteError, StreamBroken } from "../../errors.js";
import type { Payload } from "../../types.js";
import { type Failure, type Incoming, isFailure } from "../codec.js";
import { isObject } from "../json.js";
import { STREAM_PREFIX } from "../rules.js";
import type { TimedCall } from "../sender.js";
import { type Cancel, Notifier, onAbort, throwIfAborted } from "../waiting.js";
import { FLUSH_METHOD, FRAME_COST, isCount, KIB, Side, type Wire } from "./wire.js";

export const FIRST_CREDIT = 16 * KIB;

const FLUSH_MS = 30_000;
const PEER_GONE = ["target_offline", "target_unavailable", "stale_route"];

const GAP = { code: "gap", message: "a part of the stream was lost" };
const VIOLATION = {
  code: "protocol_violation",
  message: "the producer broke the rules of streams",
};
const NO_ANSWER = { code: "timeout", message: "the peer did not answer, and may have no streams" };

/** What a reader tells the owner of the credit. */
export interface ReaderEvents {
  arrived(cost: number): void;
  taken(): void;
  ended(reader: Reader): void;
}

export class Reader extends Side {
  credit = FIRST_CREDIT;
  spent = 0;
  need = 0;
  want = 0;
  /** The `spent` of the last frame that the program has wholly taken. */
  taken = 0;

  private sentCredit = FIRST_CREDIT;
  private received = 0;
  private readonly frames: { items: Payload[]; spent: number }[] = [];
  private handedOver = 0;
  private outcome: { error?: unknown } | undefined;
  private readonly changed = new Notifier();
  private isFlushing = false;
  /** It aborts the stream's requests when the stream ends. */
  private readonly requests = new AbortController();
  private readonly stopListening: Cancel;

  constructor(
    wire: Wire,
    id: string,
    private readonly call: TimedCall,
    private readonly events: ReaderEvents,
  ) {
    super(wire, "reader", call.target, id);
    this.stopListening = onAbort(call.signal, () => this.leave());
  }

  async open(): Promise<void> {
    const { target, method, payload, timeoutMs } = this.call;
    try {
      const response = await this.wire.sender.request({
        target,
        method: `${STREAM_PREFIX}open`,
        payload: { stream: this.id, method, payload: payload ?? {}, credit: FIRST_CREDIT },
        messageId: this.wire.newMessageId(this.key),
        timeoutMs,
        signal: this.requests.signal,
      });
      if (response.stream_opened !== this.id) {
        this.end(new RemoteError("streams_unsupported", "this peer has no streams"));
      }
    } catch (error) {
      if (error instanceof OutcomeUnknown) this.break(NO_ANSWER);
      else this.end(error);
    }
  }

  /** Returns the next frame's items, or undefined after the last. The earlier ones count as taken. */
  async next(): Promise<Payload[] | undefined> {
    this.taken = this.handedOver;
    this.events.taken();
    while (!this.frames.length && !this.outcome) await this.changed.next();
    throwIfAborted(this.call.signal);
    const frame = this.frames.shift();
    if (!frame && this.outcome?.error) throw this.outcome.error;
    this.handedOver = frame?.spent ?? this.handedOver;
    return frame?.items;
  }

  /** The program has lost interest. */
  leave(): void {
    this.break({ code: "closed", message: "the program left the stream" });
  }

  break(failure: Failure): void {
    if (this.end(this.broken(failure))) this.send("cancel", {});
  }

  override onRefused(failure: Failure): void {
    if (!PEER_GONE.includes(failure.code)) this.break(failure);
    else if (!this.isFlushing) void this.breakAfterFlush(failure);
  }

  /**
   * A refusal overtakes the frames that the bridge has queued, which may end the stream well.
   * Sources take turns in that queue, so it has nothing more of the peer's once a request from
   * this agent to itself returns with none of the peer's messages before it.
   */
  private async breakAfterFlush(failure: Failure): Promise<void> {
    this.isFlushing = true;
    const { sender } = this.wire;
    try {
      let before: number | undefined;
      do {
        before = sender.receivedFrom.get(this.peer);
        await sender.request({
          target: sender.machineId,
          method: FLUSH_METHOD,
          payload: {},
          messageId: this.wire.newMessageId(""),
          timeoutMs: FLUSH_MS,
          signal: this.requests.signal,
        });
      } while (before !== sender.receivedFrom.get(this.peer));
    } catch {
      // The refusal is the error to report, whatever became of this request.
    }
    this.break(failure);
  }

  grant(credit: number): void {
    this.credit = credit;
    this.keepAlive();
  }

  keepAlive(): void {
    if (this.isSending) return;
    this.sentCredit = this.credit;
    this.send("credit", { credit: this.credit });
  }

  protected onWritten(): void {
    if (this.credit > this.sentCredit) this.keepAlive();
  }

  protected onFrame(name: string, frame: Incoming): void {
    const { count, error } = frame.payload;
    if (name === "data") this.onData(frame);
    else if (name === "abort") this.end(this.broken(isFailure(error) ? error : VIOLATION));
    else if (!isCount(count)) this.break(VIOLATION);
    else if (count !== this.received) this.break(GAP);
    else if (isFailure(error)) this.end(new RemoteError(error.code, error.message));
    else if (error == null) this.end();
    else this.break(VIOLATION);
  }

  private onData({ payload, size }: Incoming): void {
    const { index, items, spent, need, want } = payload;
    const hasFigures = isCount(index) && isCount(spent) && isCount(need) && isCount(want);
    if (!hasFigures || !Array.isArray(items) || !items.every(isObject)) {
      this.break(VIOLATION);
    } else if (index !== this.received) {
      this.break(GAP);
    } else if (
      spent > this.credit ||
      spent - this.spent < (items.length && Math.max(FRAME_COST, size))
    ) {
      this.break(VIOLATION);
    } else {
      const cost = spent - this.spent;
      [this.spent, this.need, this.want] = [spent, need, want];
      this.received += items.length;
      if (items.length) this.frames.push({ items, spent });
      this.changed.notify();
      this.events.arrived(cost);
    }
  }

  private broken({ code, message }: Failure): StreamBroken {
    return new StreamBroken(code, message, this.received);
  }

  /** Returns false if the stream had ended already. */
  private end(error?: unknown): boolean {
    if (this.outcome) return false;
    this.outcome = { error };
    this.forget();
    this.stopListening();
    this.requests.abort();
    this.changed.notify();
    this.events.ended(this);
    return true;
  }
}
