/** The streams that an agent reads. They share one budget, so a request never waits long behind them. */

import { NotDelivered } from "../../errors.js";
import { encodeMessage } from "../codec.js";
import { newUuid } from "../rules.js";
import type { TimedCall } from "../sender.js";
import { throwIfAborted } from "../waiting.js";
import { FIRST_CREDIT, Reader } from "./reader.js";
import { KIB, type Wire } from "./wire.js";

const MAX_STREAMS = 64;
const LEAST_BUDGET = 64 * KIB;
const MOST_BUDGET = 1024 * KIB;
/** The most that one stream may hold for a program that has not taken it. */
const MAX_UNTAKEN = 1024 * KIB;
const LEAST_GRANT = 8 * KIB;

export class Readers {
  /** The least recently granted comes first. */
  private readonly readers = new Set<Reader>();
  private readonly lastSecond: { at: number; cost: number }[] = [];
  private lastSecondCost = 0;

  constructor(private readonly wire: Wire) {}

  open(call: TimedCall): Reader {
    const { target, method, payload, messageId, signal } = call;
    // The method and the payload travel inside `open`, but must be as valid as a request's.
    encodeMessage({ type: "request", messageId, target, method }, payload, Infinity);
    throwIfAborted(signal);
    if (this.readers.size >= MAX_STREAMS) {
      const message = `an agent reads at most ${MAX_STREAMS} streams at once`;
      throw new NotDelivered({ code: "too_many_streams", message, retryable: true }, messageId);
    }
    const reader = new Reader(this.wire, newUuid(), call, {
      arrived: (cost) => {
        this.lastSecond.push({ at: performance.now(), cost });
        this.lastSecondCost += cost;
        this.grant();
      },
      taken: () => this.grant(),
      ended: (reader) => {
        this.readers.delete(reader);
        this.grant();
      },
    });
    this.readers.add(reader);
    void reader.open();
    return reader;
  }

  private budget(): number {
    const since = performance.now() - 1000;
    while (this.lastSecond[0] && this.lastSecond[0].at < since) {
      this.lastSecondCost -= this.lastSecond[0].cost;
      this.lastSecond.shift();
    }
    const queueShare = (this.wire.sender.limits.queueBytes ?? Infinity) / 4;
    return Math.floor(
      Math.min(Math.max(this.lastSecondCost, LEAST_BUDGET), MOST_BUDGET, queueShare),
    );
  }

  private grant(): void {
    const readers = [...this.readers];
    let room = readers.reduce((rest, reader) => rest - inFlight(reader), this.budget());
    for (const reader of readers) {
      // A frozen producer can use up the room, and must not stop the streams of other peers.
      if (room <= 0 && readers.some((other) => other.peer === reader.peer && inFlight(other)))
        continue;
      const credit = nextCredit(reader, room);
      const unblocks = reader.credit < reader.need;
      if (credit < reader.need || !(unblocks || credit >= reader.credit + LEAST_GRANT)) continue;
      room += inFlight(reader);
      reader.grant(credit);
      room -= inFlight(reader);
      this.readers.delete(reader);
      this.readers.add(reader);
    }
  }
}

function inFlight({ credit, spent, need, want }: Reader): number {
  return need > credit ? 0 : Math.max(0, Math.min(credit, want) - spent);
}

function nextCredit(reader: Reader, room: number): number {
  const share = reader.spent + inFlight(reader) + Math.max(room, FIRST_CREDIT);
  const useful = Math.max(Math.min(reader.want + FIRST_CREDIT, share), reader.need);
  return Math.min(useful, reader.taken + MAX_UNTAKEN);
}
