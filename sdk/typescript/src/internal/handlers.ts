/** A program's handlers, the messages that they get, and what their errors are answered with. */

import { RemoteError } from "../errors.js";
import type { Message, Payload } from "../types.js";
import type { Failure } from "./codec.js";
import type { Log } from "./log.js";
import { isMethod, STREAM_PREFIX } from "./rules.js";

export const UNKNOWN_METHOD: Failure = {
  code: "unknown_method",
  message: "there is no such method",
};

type Kind = Message["type"];

/** A message whose handler can be told to stop. Few handlers ask, so the signal is made on demand. */
export class Delivery implements Message {
  readonly type: Kind;
  readonly source: string;
  readonly method: string;
  readonly messageId: string;
  readonly routedAt: number;
  readonly payload: Payload;
  isAborted = false;
  private controller: AbortController | undefined;

  constructor(fields: Omit<Message, "signal">) {
    this.type = fields.type;
    this.source = fields.source;
    this.method = fields.method;
    this.messageId = fields.messageId;
    this.routedAt = fields.routedAt;
    this.payload = fields.payload;
  }

  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.isAborted) this.controller.abort();
    return this.controller.signal;
  }

  abort(): void {
    this.isAborted = true;
    this.controller?.abort();
  }

  toString(): string {
    return `${this.type} ${this.method} ${this.messageId} from ${this.source}`;
  }
}

export type Handler = (message: Message) => unknown;

export class Handlers {
  private readonly handlers = new Map<string, Handler>();

  constructor(private readonly log: Log) {}

  add<P>(kind: Kind, method: string, handler: (message: Message<P>) => unknown): void {
    if (method !== "*" && (!isMethod(method) || method.startsWith(STREAM_PREFIX))) {
      throw new RangeError(
        `name a method that matches [a-z][a-z0-9._-]{0,127} and is not under ${STREAM_PREFIX}, or *`,
      );
    }
    if (this.handlers.has(`${kind} ${method}`))
      throw new RangeError(`${method} has a handler already`);
    this.handlers.set(`${kind} ${method}`, handler as Handler);
  }

  find({ type, method }: Delivery): Handler | undefined {
    return this.handlers.get(`${type} ${method}`) ?? this.handlers.get(`${type} *`);
  }

  /** Returns what to tell the sender. An error's text was not written for another device. */
  failureOf(message: Delivery, error: unknown): Failure {
    if (error instanceof RemoteError && message.type !== "event") {
      return { code: String(error.code), message: error.message };
    }
    if (!message.isAborted) this.log.failure(`the handler of ${message}`, error);
    return { code: "handler_failed", message: "the handler failed; see the agent's log" };
  }
}
