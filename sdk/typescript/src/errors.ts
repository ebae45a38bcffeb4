/** The library's errors. It never puts a payload or a cookie into one. */

import type { Endpoint } from "./types.js";

/** `code` is for programs and `message` for people. */
export class BridgeError extends Error {
  override name = "BridgeError";

  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

/** The URL, the cookie, the CA, the profile or the stored machine id cannot be used. */
export class Misconfigured extends BridgeError {
  override name = "Misconfigured";

  constructor(message: string) {
    super("misconfigured", message);
  }
}

/** Why a message was refused. */
export interface Problem {
  code: string;
  message: string;
  retryable: boolean;
  retryAfterMs?: number | undefined;
}

/** The message with this id certainly did not reach its target, so it is safe to send again. */
export class NotDelivered extends BridgeError {
  override name = "NotDelivered";
  readonly retryable: boolean;
  readonly retryAfterMs: number | undefined;

  constructor(
    problem: Problem,
    readonly messageId: string,
  ) {
    super(problem.code, problem.message);
    this.retryable = problem.retryable;
    this.retryAfterMs = problem.retryAfterMs;
  }
}

/** The request was sent and no response came. The target may or may not have acted on it. */
export class OutcomeUnknown extends BridgeError {
  override name = "OutcomeUnknown";

  constructor(
    why: string,
    readonly messageId: string,
  ) {
    super("outcome_unknown", `${why}; the target may have acted on the message`);
  }
}

/** The target answered with a failure. Throw this in a handler to answer with one. */
export class RemoteError extends BridgeError {
  override name = "RemoteError";
}

/** The agent will not connect again by itself. */
export class Stopped extends BridgeError {
  override name = "Stopped";

  constructor(
    code: string,
    message: string,
    readonly closeCode?: number,
  ) {
    super(code, message);
  }
}

/** The bridge cannot be used just now. `retryAfterMs` is how long it asked us to wait. */
export class Unreachable extends BridgeError {
  override name = "Unreachable";

  constructor(
    message: string,
    code = "unreachable",
    readonly retryAfterMs = 0,
  ) {
    super(code, message);
  }
}

/** The management API refused a call. */
export class ApiError extends BridgeError {
  override name = "ApiError";

  constructor(
    code: string,
    message: string,
    readonly status: number,
  ) {
    super(code, message);
  }
}

/** A name matches no endpoint, or matches several, which are the `candidates`. */
export class UnknownTarget extends BridgeError {
  override name = "UnknownTarget";

  constructor(
    name: string,
    readonly candidates: readonly Endpoint[],
  ) {
    super(
      candidates.length ? "ambiguous_target" : "unknown_target",
      candidates.length
        ? `${JSON.stringify(name)} fits ${candidates.length} endpoints`
        : `no endpoint has the name or machine id ${JSON.stringify(name)}`,
    );
  }
}

/** A stream ended early. `received` items had arrived, so the program can choose to resume. */
export class StreamBroken extends BridgeError {
  override name = "StreamBroken";

  constructor(
    code: string,
    why: string,
    readonly received: number,
  ) {
    super(code, `the stream broke after ${received} item${received === 1 ? "" : "s"}: ${why}`);
  }
}
