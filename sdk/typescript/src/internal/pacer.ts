/**
 * Keeps sending under the bridge's rate limits, by running the same token buckets with a margin.
 *
 * Each bucket is stored as the time at which it will be full again. A frame moves that time later
 * by its cost, and must wait if that would put it more than one burst into the future.
 */

import type { Limits } from "../types.js";

const RATE_SHARE = 0.95;
/** The rest of the burst is left for pings, and for frames that arrive bunched together. */
const BURST_SHARE = 0.6;

/** A ping follows a frame once this much has been written. The bridge counts it as a message. */
export const BYTES_PER_PING = 32 * 1024;

/** One pacer serves all of an agent's connections, since reconnecting refills no bucket. */
export class Pacer {
  private messageCostMs = 0;
  private byteCostMs = 0;
  private burstMs = 0;
  private messagesFullAt = -Infinity;
  private bytesFullAt = -Infinity;

  setLimits(limits: Limits): void {
    this.messageCostMs = costMs(limits.endpointMessageRate, limits.userMessageRate);
    this.byteCostMs = costMs(limits.endpointByteRate, limits.userByteRate);
    this.burstMs = (limits.burstSeconds ?? 2) * 1000 * BURST_SHARE;
  }

  /** Counts a frame and returns 0, or counts nothing and returns the milliseconds to wait. */
  take(bytes: number, now: number): number {
    const messages = 1 + Math.min(1, bytes / BYTES_PER_PING);
    const messagesFullAt = Math.max(this.messagesFullAt, now) + messages * this.messageCostMs;
    const bytesFullAt = Math.max(this.bytesFullAt, now) + bytes * this.byteCostMs;
    // A frame that costs more than a whole burst passes once its bucket is full.
    const readyAt = Math.max(
      Math.min(messagesFullAt - this.burstMs, this.messagesFullAt),
      Math.min(bytesFullAt - this.burstMs, this.bytesFullAt),
    );
    if (readyAt > now) return readyAt - now;
    this.messagesFullAt = messagesFullAt;
    this.bytesFullAt = bytesFullAt;
    return 0;
  }

  /** Allows nothing for `ms`. Then it resumes with empty buckets, since a burst would fail. */
  pause(ms: number, now: number): void {
    const fullAt = now + ms + this.burstMs;
    this.messagesFullAt = Math.max(this.messagesFullAt, fullAt);
    this.bytesFullAt = Math.max(this.bytesFullAt, fullAt);
  }
}

function costMs(...rates: (number | undefined)[]): number {
  return Math.max(...rates.map((rate) => (rate && rate > 0 ? 1000 / (rate * RATE_SHARE) : 0)));
}
