/** Writes outgoing frames in order, as fast as the rate limits and the link allow. */

import type { Limits } from "../types.js";
import type { Encoded } from "./codec.js";
import type { Link } from "./link.js";
import { Pacer } from "./pacer.js";
import { after, type Cancel } from "./waiting.js";

const BACKLOG_FRAMES = 256;

export interface Queued {
  readonly frame: Encoded;
  /** Is called once, unless the frame is withdrawn first. */
  settle(isWritten: boolean): void;
}

export class Outbox {
  private readonly pacer = new Pacer();
  private readonly queue = new Set<Queued>();
  private link: Link | undefined;
  private cancelTimer: Cancel | undefined;

  get isOpen(): boolean {
    return this.link !== undefined;
  }

  open(link: Link, limits: Limits): void {
    this.pacer.setLimits(limits);
    this.link = link;
  }

  /** Drops the queued frames, since none may be sent on a later connection. */
  close(): void {
    this.link = undefined;
    this.cancelTimer?.();
    this.cancelTimer = undefined;
    const dropped = [...this.queue];
    this.queue.clear();
    for (const queued of dropped) queued.settle(false);
  }

  put(queued: Queued): void {
    if (!this.link) {
      queued.settle(false);
      return;
    }
    this.queue.add(queued);
    this.flush();
  }

  /** Queues a frame that nobody waits for, unless the queue is already long. */
  offer(frame: Encoded): void {
    if (this.queue.size < BACKLOG_FRAMES) this.put({ frame, settle() {} });
  }

  withdraw(queued: Queued): void {
    this.queue.delete(queued);
  }

  pause(ms: number): void {
    this.pacer.pause(ms, performance.now());
  }

  /** Writes what can be written now. Call it when the link may have room again. */
  flush(): void {
    for (const queued of this.queue) {
      // `settle` may queue a frame and so start the timer, which is why each turn checks it.
      if (this.cancelTimer || !this.link?.hasRoom) return;
      const waitMs = this.pacer.take(queued.frame.bytes, performance.now());
      if (waitMs) {
        this.cancelTimer = after(waitMs, () => {
          this.cancelTimer = undefined;
          this.flush();
        });
        return;
      }
      this.queue.delete(queued);
      this.link.write(queued.frame);
      queued.settle(true);
    }
  }
}
