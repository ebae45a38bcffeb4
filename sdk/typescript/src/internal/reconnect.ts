/** What a close code or a refused upgrade means: `Stopped` is final, `Unreachable` is retried. */

import { type Problem, Stopped, Unreachable } from "../errors.js";
import type { HttpResponse } from "../network.js";
import { parseObject } from "./json.js";

export type Reason = Stopped | Unreachable;

/** The delays between attempts. They return to `firstMs` after `resetAfterMs` online. */
export interface Backoff {
  firstMs: number;
  longestMs: number;
  resetAfterMs: number;
}

export function readBackoff(given: Partial<Backoff> = {}): Backoff {
  const { firstMs = 500, longestMs = 30_000, resetAfterMs = 60_000 } = given;
  return { firstMs, longestMs, resetAfterMs };
}

const LONGEST_RETRY_AFTER_SECONDS = 300;

const VIOLATION = ["protocol_violation", "the bridge reported a breach of the protocol"] as const;

// Any other code is followed by a new attempt. That includes 1001, which iOS gives a dropped link.
const FINAL_CLOSES: Record<number, readonly [code: string, message: string]> = {
  1000: ["closed", "the bridge closed the connection"],
  1002: VIOLATION,
  1003: VIOLATION,
  1007: VIOLATION,
  1008: VIOLATION,
  1009: VIOLATION,
  4001: ["replaced", "a newer connection has taken over this machine id"],
  4002: ["endpoint_revoked", "this endpoint is revoked"],
  4003: ["unauthorized", "the login session has ended"],
};

/** Even the longest delay is random, so that clients do not all reconnect together. */
export function backoffDelay({ firstMs, longestMs }: Backoff, failures: number): number {
  return Math.min(firstMs * 2 ** Math.min(failures, 64), longestMs / 2) * (1 + Math.random());
}

/** `error` is the error frame that came directly before the close, if there was one. */
export function afterClose(code: number, error: Problem | undefined): Reason {
  const final = FINAL_CLOSES[code];
  if (!final) return new Unreachable(`the connection to the bridge ended with close code ${code}`);
  return new Stopped(error?.code ?? final[0], error?.message ?? final[1], code);
}

/**
 * Once the agent has been online its URL is known to be right, so an answer that is not the
 * bridge's comes from something in between, such as a reverse proxy that is reloading.
 */
export function afterRefusal(response: HttpResponse, hasBeenOnline: boolean): Reason {
  const { status } = response;
  if (status === 401) {
    return new Stopped("unauthorized", "the cookie is not that of a valid login session");
  }
  if (status === 403 && (!hasBeenOnline || isFromBridge(response))) {
    const causes = "it requires TLS, and an Origin in BRIDGE_PUBLIC_URL or BRIDGE_ALLOWED_ORIGINS";
    return new Stopped("forbidden", `the bridge forbids this connection; ${causes}`);
  }
  if (status !== 408 && status !== 429 && status < 500 && !hasBeenOnline) {
    return new Stopped("not_a_bridge", `the URL leads to no bridge: HTTP status ${status}`);
  }
  return tryLater(response);
}

/** The error for an HTTP status that may pass. */
export function tryLater({ status, retryAfter = "" }: HttpResponse): Unreachable {
  const seconds = /^\d+$/.test(retryAfter) ? Number(retryAfter) : 0;
  return new Unreachable(
    `the bridge answered with HTTP status ${status}`,
    status === 429 ? "rate_limited" : "service_unavailable",
    Math.min(seconds, LONGEST_RETRY_AFTER_SECONDS) * 1000,
  );
}

export function isFromBridge({ status, body }: HttpResponse): boolean {
  return parseObject(body)?.code === status;
}
