/**
 * Queues incoming messages for their handlers, in bounded memory.
 *
 * Each source has two queues: its events run one at a time, and its requests run concurrently.
 * A full queue refuses messages and never pauses reading, since a handler may be waiting for a
 * response that has not been read yet.
 */

import type { Incoming } from "./codec.js";
import { Delivery } from "./handlers.js";

const CONCURRENT_REQUESTS = 256;
const QUEUE_SIZE = 16 * 1024 * 1024;
const TOTAL_SIZE = 4 * QUEUE_SIZE;
/** A message counts as the length of its frame plus this much. */
const OVERHEAD = 256;

interface Queue {
  readonly key: string;
  readonly waiting: Incoming[];
  running: number;
  /** The size of both the waiting and the running messages. */
  size: number;
}

export class Inbox {
  private readonly queues = new Map<string, Queue>();
  private readonly running = new Set<Delivery>();
  private size = 0;
  private isClosed = false;

  /** `handle` never rejects. */
  constructor(private readonly handle: (frame: Incoming, message: Delivery) => Promise<void>) {}

  /** Returns false if there is no room for the message, or the inbox is closed. */
  offer(frame: Incoming): boolean {
    if (this.isClosed) return false;
    const key = frame.type + frame.source;
    const queue = this.queues.get(key) ?? { key, waiting: [], running: 0, size: 0 };
    const size = frame.size + OVERHEAD;
    if (queue.size + size > QUEUE_SIZE || this.size + size > TOTAL_SIZE) return false;
    this.queues.set(key, queue);
    queue.waiting.push(frame);
    queue.size += size;
    this.size += size;
    if (queue.running < (frame.type === "request" ? CONCURRENT_REQUESTS : 1)) void this.work(queue);
    return true;
  }

  /** Tells the running handlers to stop, and starts no more. */
  close(): void {
    this.isClosed = true;
    for (const message of this.running) message.abort();
  }

  private async work(queue: Queue): Promise<void> {
    queue.running += 1;
    for (
      let frame = queue.waiting.shift();
      frame && !this.isClosed;
      frame = queue.waiting.shift()
    ) {
      const message = new Delivery(frame);
      this.running.add(message);
      await this.handle(frame, message);
      this.running.delete(message);
      queue.size -= frame.size + OVERHEAD;
      this.size -= frame.size + OVERHEAD;
    }
    queue.running -= 1;
    if (!queue.running) this.queues.delete(queue.key);
  }
}
