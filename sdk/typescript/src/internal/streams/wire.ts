/** What both ends of a stream share: the figures of docs/streams.md, and sending its frames. */

import { type Encoded, encodeJson, type Failure, type Incoming, measure } from "../codec.js";
import { Recent } from "../recent.js";
import { REMEMBERED_MESSAGES } from "../refusals.js";
import { newUuid, STREAM_PREFIX } from "../rules.js";
import type { Sender } from "../sender.js";
import { Notifier } from "../waiting.js";
import { TICK_MS } from "../wake.js";

export const KIB = 1024;
/** What a `data` frame with items costs, besides its items. */
export const FRAME_COST = KIB;
export const FLUSH_METHOD = `${STREAM_PREFIX}flush`;
const KEEP_ALIVE_MS = 10_000;
const SILENCE_MS = 120_000;

export type EventName = "data" | "credit" | "end" | "cancel" | "abort";

export function isCount(value: unknown): value is number {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

/** Sends the frames of streams, and remembers whose they were in case the bridge refuses one. */
export class Wire {
  /** For each message id, the `key` of its stream, or "" if it answers an unknown one. */
  readonly owners = new Recent<string>(REMEMBERED_MESSAGES);
  /** The streams that are running, by their `key`. */
  readonly sides = new Map<string, Side>();
  readonly sideEnded = new Notifier();
  /** When each peer was last sent an `end`. */
  readonly endSentAt = new Map<string, number>();

  constructor(readonly sender: Sender) {}

  send(target: string, name: EventName, json: Encoded, owner: string, settle = () => {}): void {
    this.sender.outbox.put({ frame: this.encode(target, name, json, owner), settle });
  }

  /** Answers a frame of an unknown stream, unless the outbox is long already. */
  offer(target: string, name: EventName, payload: object): void {
    this.sender.outbox.offer(this.encode(target, name, measure(JSON.stringify(payload)), ""));
  }

  respond(request: Incoming, payload: object, owner = ""): void {
    const frame = this.sender.encodeResponse(request, payload, this.newMessageId(owner));
    if (owner) this.sender.outbox.put({ frame, settle() {} });
    else this.sender.outbox.offer(frame);
  }

  newMessageId(owner: string): string {
    const messageId = newUuid();
    this.owners.set(messageId, owner);
    return messageId;
  }

  private encode(target: string, name: EventName, json: Encoded, owner: string) {
    const header = {
      type: "event",
      messageId: this.newMessageId(owner),
      target,
      method: STREAM_PREFIX + name,
    } as const;
    return encodeJson(header, json, this.sender.limits.maxFrameBytes);
  }
}

export function keyOf(role: "reader" | "producer", peer: string, id: string): string {
  return `${role} ${peer} ${id}`;
}

/** One end of a stream. It keeps the stream alive, and notices a silent peer. */
export abstract class Side {
  readonly key: string;
  /** A stream has one frame at most in the outbox, so that streams and requests take turns. */
  protected isSending = false;
  private idleMs = 0;
  private silenceMs = 0;

  constructor(
    protected readonly wire: Wire,
    role: "reader" | "producer",
    readonly peer: string,
    readonly id: string,
  ) {
    this.key = keyOf(role, peer, id);
    wire.sides.set(this.key, this);
  }

  /** Ends the stream early, and tells the peer. */
  abstract break(failure: Failure): void;
  /** Sends a frame that changes nothing. */
  abstract keepAlive(): void;
  protected abstract onFrame(name: string, frame: Incoming): void;
  /** Sends what is due, now that the last frame has been written. */
  protected abstract onWritten(): void;

  protected get isRunning(): boolean {
    return this.wire.sides.get(this.key) === this;
  }

  receive(name: string, frame: Incoming): void {
    this.silenceMs = 0;
    this.onFrame(name, frame);
  }

  /** The bridge refused one of the stream's frames. */
  onRefused(failure: Failure): void {
    this.break(failure);
  }

  tick(): void {
    this.idleMs += TICK_MS;
    this.silenceMs += TICK_MS;
    if (this.silenceMs >= SILENCE_MS)
      this.break({ code: "timeout", message: "the peer has gone silent" });
    else if (this.idleMs >= KEEP_ALIVE_MS) this.keepAlive();
  }

  /** `items` is the JSON text of an array, which joins the fields. */
  protected send(name: EventName, fields: object, items?: Encoded): void {
    let json = measure(JSON.stringify({ stream: this.id, ...fields }));
    if (items) {
      const key = ',"items":';
      const text = `${json.text.slice(0, -1)}${key}${items.text}}`;
      json = { text, bytes: json.bytes + key.length + items.bytes };
    }
    this.idleMs = 0;
    this.isSending = true;
    this.wire.send(this.peer, name, json, this.key, () => {
      this.isSending = false;
      if (this.isRunning && this.wire.sender.outbox.isOpen) this.onWritten();
    });
  }

  protected forget(): void {
    this.wire.sides.delete(this.key);
    this.wire.sideEnded.notify();
  }
}
