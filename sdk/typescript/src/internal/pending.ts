/** The requests that are waiting for a response. */

import { NotDelivered, OutcomeUnknown, type Problem } from "../errors.js";
import type { Payload } from "../types.js";
import type { Encoded, Header, Response } from "./codec.js";
import type { Outbox } from "./outbox.js";
import { Recent } from "./recent.js";
import { after, onAbort } from "./waiting.js";

/** A duplicate response can only match a request whose id was reused, which happens soon or never. */
const REMEMBERED_RESPONSES = 4096;

interface Request {
  target: string;
  succeed(payload: Payload): void;
  refuse(problem: Problem): void;
  giveUp(why: string, code: string): void;
}

/** Ids are compared in lower case, since some peers answer in upper case. */
export class PendingRequests {
  private readonly requests = new Map<string, Request>();
  private readonly responseIds = new Recent<true>(REMEMBERED_RESPONSES);

  constructor(private readonly outbox: Outbox) {}

  has(messageId: string): boolean {
    return this.requests.has(messageId.toLowerCase());
  }

  /** Queues a request, and returns its response's payload. */
  send(
    { messageId, target }: Header,
    frame: Encoded,
    timeoutMs: number,
    signal?: AbortSignal,
  ): Promise<Payload> {
    return new Promise((resolve, reject) => {
      const key = messageId.toLowerCase();
      let wasWritten = false;
      const queued = {
        frame,
        settle(isWritten: boolean) {
          wasWritten = isWritten;
        },
      };
      const finish = <T>(settle: (outcome: T) => void, outcome: T) => {
        this.requests.delete(key);
        this.outbox.withdraw(queued);
        cancelTimer();
        stopListening();
        settle(outcome);
      };
      const request: Request = {
        target,
        succeed: (payload) => finish(resolve, payload),
        refuse: (problem) => finish(reject, new NotDelivered(problem, messageId)),
        giveUp: (why, code) => {
          if (wasWritten) finish(reject, new OutcomeUnknown(why, messageId));
          else request.refuse({ code, message: `${why}; nothing was sent`, retryable: true });
        },
      };
      const cancelTimer = after(timeoutMs, () =>
        request.giveUp("the request timed out", "send_timeout"),
      );
      const stopListening = onAbort(signal, (reason) => finish(reject, reason));
      this.requests.set(key, request);
      this.outbox.put(queued);
    });
  }

  /** Returns false for a response that is late, unexpected, misdirected or a duplicate. */
  answer({ messageId, replyTo, source, payload }: Response): boolean {
    const request = this.requests.get(replyTo.toLowerCase());
    const responseId = messageId.toLowerCase();
    if (request?.target !== source || this.responseIds.get(responseId)) return false;
    this.responseIds.set(responseId, true);
    request.succeed(payload);
    return true;
  }

  /** Returns false if no waiting request has this id. */
  refuse(messageId: string, problem: Problem): boolean {
    const request = this.requests.get(messageId.toLowerCase());
    request?.refuse(problem);
    return request !== undefined;
  }

  failAll(): void {
    for (const request of this.requests.values()) {
      request.giveUp("the connection ended", "not_connected");
    }
  }
}
