/**
 * Writes to an open socket, and uses pings to learn how much of that the bridge has read.
 *
 * That one measure bounds what waits in the socket, since React Native has no `bufferedAmount`, and
 * tells a slow upload from a dead link. Where the platform hides pongs, the ping is a response
 * that this endpoint sends to itself. Its return, or its refusal, is the pong.
 */

import type { Socket } from "../network.js";
import { type Encoded, encodeMessage, type Heartbeat } from "./codec.js";
import { BYTES_PER_PING } from "./pacer.js";
import { MAX_FRAME_BYTES, newUuid } from "./rules.js";

const MAX_UNREAD_BYTES = 2 * 1024 * 1024;
/** A pong is given extra time for the bytes ahead of its ping, as on a link of 25 kB/s. */
const SLOWEST_BYTES_PER_MS = 25;
const WAKE_PONG_MS = 2000;

export class Link {
  private writtenBytes = 0;
  private readBytes = 0;
  private writtenAtLastPing = 0;
  /** For each unanswered ping, oldest first, how many bytes were written before it. */
  private readonly pings = new Map<string, number>();
  private silenceMs = 0;
  /** While the link is being tested: the ping that decides, and how long a silence is too long. */
  private test: { ping: string; patienceMs: number } | undefined;

  constructor(
    private readonly socket: Socket,
    readonly machineId: string,
    private readonly heartbeat: Heartbeat,
  ) {}

  get hasRoom(): boolean {
    return this.writtenBytes - this.readBytes < MAX_UNREAD_BYTES;
  }

  write({ text, bytes }: Encoded): void {
    this.socket.send(text);
    this.writtenBytes += bytes;
    if (this.writtenBytes - this.writtenAtLastPing >= BYTES_PER_PING) this.ping();
  }

  onActivity(): void {
    this.silenceMs = 0;
  }

  /** Returns false if this is not the id of a ping. A pong also answers all earlier pings. */
  onPong(id: string): boolean {
    if (!this.pings.has(id)) return false;
    for (const [ping, bytesBefore] of this.pings) {
      this.pings.delete(ping);
      this.readBytes = bytesBefore;
      if (ping === this.test?.ping) this.test = undefined;
      if (ping === id) break;
    }
    return true;
  }

  /** After waking, only a pong shows that the link works, since other data may date from before. */
  onWake(): void {
    this.startTest(WAKE_PONG_MS);
  }

  /**
   * Returns false once the link is dead. Silence is counted in ticks and not by a clock, so time
   * in which the program could not read does not count against the link.
   */
  tick(elapsedMs: number): boolean {
    this.silenceMs += elapsedMs;
    if (this.test) {
      const [bytesBefore = this.readBytes] = this.pings.values();
      const uploadMs = (bytesBefore - this.readBytes) / SLOWEST_BYTES_PER_MS;
      return this.silenceMs < this.test.patienceMs + uploadMs;
    }
    const { intervalMs, timeoutMs } = this.heartbeat;
    if (this.silenceMs >= intervalMs + timeoutMs / 2) this.startTest(timeoutMs / 2);
    return true;
  }

  private startTest(patienceMs: number): void {
    this.silenceMs = 0;
    this.test = { ping: this.ping(), patienceMs };
  }

  private ping(): string {
    const id = newUuid();
    this.pings.set(id, this.writtenBytes);
    this.writtenAtLastPing = this.writtenBytes;
    if (this.socket.ping) {
      this.socket.ping(id);
    } else {
      const header = {
        type: "response",
        messageId: id,
        replyTo: id,
        target: this.machineId,
      } as const;
      this.socket.send(encodeMessage(header, {}, MAX_FRAME_BYTES).text);
    }
    return id;
  }
}
