/**
 * Keeps a closing agent online until the `end` of each of its streams has reached the reader.
 *
 * An `end` may still be between two instances when the bridge confirms a close. The reader's next
 * frame would then be refused as `target_offline`, and it would give up on a stream that was complete.
 */

import { NotDelivered, OutcomeUnknown } from "../../errors.js";
import { FLUSH_METHOD, type Wire } from "./wire.js";

/** An older `end` has arrived, or never will. */
const RECENT_MS = 30_000;
/** A peer that disconnects just then never answers, but the bridge refuses the next attempt. */
const REPEAT_MS = 500;
/** These say nothing about the peer. */
const UNSENT = ["send_timeout", "rate_limited"];

/** Waits until each peer with a recent `end` has it or has gone, but not past `deadline`. */
export async function flushEnds(wire: Wire, deadline: number): Promise<void> {
  const recent = [...wire.endSentAt].filter(([, at]) => at > performance.now() - RECENT_MS);
  await Promise.all(recent.map(([peer]) => ask(wire, peer, deadline)));
}

async function ask(wire: Wire, target: string, deadline: number): Promise<void> {
  // The attempts share one id, so a slow answer to any of them counts.
  const call = { target, method: FLUSH_METHOD, payload: {}, messageId: wire.newMessageId("") };
  while (performance.now() < deadline) {
    try {
      const timeoutMs = Math.min(REPEAT_MS, deadline - performance.now());
      await wire.sender.request({ ...call, timeoutMs });
      return;
    } catch (error) {
      const isUnsent = error instanceof NotDelivered && UNSENT.includes(error.code);
      if (!(isUnsent || error instanceof OutcomeUnknown)) return;
    }
  }
}
