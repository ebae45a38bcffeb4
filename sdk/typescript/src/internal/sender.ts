/** Checks, encodes and queues what an agent sends, across all its connections. */

import { NotDelivered, type Problem } from "../errors.js";
import type { Limits, Payload } from "../types.js";
import { type Encoded, encodeMessage, type Header, type Incoming } from "./codec.js";
import type { Link } from "./link.js";
import { Outbox } from "./outbox.js";
import { PendingRequests } from "./pending.js";
import { MAX_FRAME_BYTES } from "./rules.js";
import { onAbort, throwIfAborted } from "./waiting.js";

/** Without advice from the bridge, this pause is long enough for it to forget a refusal. */
const DEFAULT_PAUSE_MS = 1250;

export interface Call {
  target: string;
  method: string;
  payload: unknown;
  messageId: string;
  signal?: AbortSignal | undefined;
}

export interface TimedCall extends Call {
  timeoutMs: number;
}

export class Sender {
  readonly outbox = new Outbox();
  readonly pending = new PendingRequests(this.outbox);
  /** How many messages have arrived, by source. */
  readonly receivedFrom = new Map<string, number>();
  machineId = "";
  limits: Limits = { maxFrameBytes: MAX_FRAME_BYTES, maxEndpoints: 0 };
  private notConnected: Problem = {
    code: "not_connected",
    message: "not connected",
    retryable: true,
  };

  goOnline(link: Link, limits: Limits): void {
    this.machineId = link.machineId;
    this.limits = limits;
    this.outbox.open(link, limits);
  }

  goOffline(why: string, willReconnect: boolean): void {
    this.notConnected = {
      code: "not_connected",
      message: `not connected: ${why}`,
      retryable: willReconnect,
    };
    this.outbox.close();
    this.pending.failAll();
  }

  countReceived(source: string): void {
    this.receivedFrom.set(source, (this.receivedFrom.get(source) ?? 0) + 1);
  }

  slowDownAfter({ code, retryAfterMs }: Problem): void {
    if (code === "rate_limited") this.outbox.pause(retryAfterMs || DEFAULT_PAUSE_MS);
  }

  /** Throws at once if nothing can be sent. Otherwise it resolves to the response's payload. */
  request(call: TimedCall): Promise<Payload> {
    const [header, frame] = this.prepare("request", call);
    return this.pending.send(header, frame, call.timeoutMs, call.signal);
  }

  /** Resolves to the event's id once it is written. */
  send(call: Call): Promise<string> {
    const [{ messageId }, frame] = this.prepare("event", call);
    return new Promise((resolve, reject) => {
      const stopListening = onAbort(call.signal, (reason) => {
        this.outbox.withdraw(queued);
        reject(reason);
      });
      const settle = (isWritten: boolean) => {
        stopListening();
        if (isWritten) resolve(messageId);
        else reject(new NotDelivered(this.notConnected, messageId));
      };
      const queued = { frame, settle };
      this.outbox.put(queued);
    });
  }

  /** Throws `NotDelivered` for a payload that cannot be sent. */
  encodeResponse(request: Incoming, payload: unknown, messageId: string): Encoded {
    const header = {
      type: "response",
      messageId,
      target: request.source,
      replyTo: request.messageId,
    } as const;
    return encodeMessage(header, payload, this.limits.maxFrameBytes);
  }

  private prepare(type: "request" | "event", call: Call): [Header, Encoded] {
    const { target, method, payload, messageId, signal } = call;
    throwIfAborted(signal);
    const header = { type, messageId, target, method };
    const frame = encodeMessage(header, payload, this.limits.maxFrameBytes);
    if (this.pending.has(messageId)) {
      throw new RangeError("a request with this messageId is still waiting for its response");
    }
    if (!this.outbox.isOpen) throw new NotDelivered(this.notConnected, messageId);
    return [header, frame];
  }
}
