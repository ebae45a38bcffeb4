/** Makes sure that the program learns of an event that the bridge refuses after `send` resolved. */

import { NotDelivered, type Problem } from "../errors.js";
import { printable } from "../names.js";
import type { Log } from "./log.js";
import { Recent } from "./recent.js";

/** At the default rate this is over 30 s of sending, which is longer than a refusal usually takes. */
export const REMEMBERED_MESSAGES = 16_384;

interface SentEvent {
  target: string;
  method: string;
}

/** A refused message that is too old to be remembered may have been an event to any target. */
const FORGOTTEN: SentEvent = { target: "*", method: "of unknown method" };

export class Refusals {
  callback: ((refusal: NotDelivered) => void) | undefined;
  private readonly sent = new Recent<SentEvent | null>(REMEMBERED_MESSAGES);
  /** For each target, the first refusal that the program has not seen. */
  private readonly unreported = new Map<string, NotDelivered>();

  constructor(private readonly log: Log) {}

  /** The bridge names only a message's id. `event` is null for a request or a response. */
  remember(messageId: string, event: SentEvent | null): void {
    if (!this.callback) this.sent.set(messageId, event);
  }

  report(messageId: string, problem: Problem): void {
    const { callback } = this;
    if (callback) {
      this.log.guard("the onRefused callback", () =>
        callback(new NotDelivered(problem, messageId)),
      );
      return;
    }
    this.log.discard("refused_by_bridge", printable(`${messageId}, ${problem.code}`));
    const known = this.sent.get(messageId);
    const event = known === undefined && this.sent.hasForgotten ? FORGOTTEN : known;
    if (event && !this.unreported.has(event.target)) {
      const message = `the earlier event ${event.method} (${messageId}) was refused: ${problem.message}`;
      this.unreported.set(event.target, new NotDelivered({ ...problem, message }, messageId));
    }
  }

  throwFor(target: string): void {
    for (const key of [target, FORGOTTEN.target]) {
      const refusal = this.unreported.get(key);
      if (this.unreported.delete(key)) throw refusal;
    }
  }

  throwAny(): void {
    const [first, ...others] = this.unreported.values();
    this.unreported.clear();
    if (!first) return;
    for (const other of others) first.message += `; also, ${other.message}`;
    throw first;
  }
}
