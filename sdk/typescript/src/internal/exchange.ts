/** Dispatches what arrives to requests, handlers and streams, across all an agent's connections. */

import type { Problem } from "../errors.js";
import type { Payload } from "../types.js";
import {
  type Encoded,
  failurePayload,
  type Incoming,
  type Response,
  throwIfFailure,
} from "./codec.js";
import { type Delivery, Handlers, UNKNOWN_METHOD } from "./handlers.js";
import { Inbox } from "./inbox.js";
import type { Log } from "./log.js";
import { Refusals } from "./refusals.js";
import { newUuid, STREAM_PREFIX } from "./rules.js";
import { type Call, Sender, type TimedCall } from "./sender.js";
import { Streams } from "./streams/streams.js";

const BUSY = failurePayload({
  code: "busy",
  message: "too many requests wait, or the agent is closing; this did not run",
});

export class Exchange {
  readonly sender = new Sender();
  readonly handlers: Handlers;
  readonly refusals: Refusals;
  readonly streams: Streams;
  private readonly inbox = new Inbox((frame, message) => this.handle(frame, message));

  constructor(readonly log: Log) {
    this.handlers = new Handlers(log);
    this.refusals = new Refusals(log);
    this.streams = new Streams(this.sender, this.handlers);
  }

  request(call: TimedCall): Promise<Payload> {
    this.refusals.remember(call.messageId, null);
    return this.sender.request(call).then(throwIfFailure);
  }

  send(call: Call): Promise<string> {
    this.refusals.throwFor(call.target);
    this.refusals.remember(call.messageId, { target: call.target, method: call.method });
    return this.sender.send(call);
  }

  goOffline(why: string, willReconnect: boolean): void {
    this.sender.goOffline(why, willReconnect);
    this.streams.breakAll({ code: "connection_lost", message: why });
  }

  stopHandlers(streamPatienceMs: number): Promise<void> {
    this.inbox.close();
    return this.streams.close(streamPatienceMs);
  }

  onResponse(response: Response): void {
    this.sender.countReceived(response.source);
    if (!this.sender.pending.answer(response))
      this.log.discard("unmatched_response", response.messageId);
  }

  onMessage(frame: Incoming): void {
    this.sender.countReceived(frame.source);
    if (frame.method.startsWith(STREAM_PREFIX)) {
      this.streams.receive(frame);
    } else if (!this.inbox.offer(frame)) {
      this.log.discard("handler_overrun", `${frame.method} from ${frame.source}`);
      if (frame.type === "request") this.sender.outbox.offer(this.encodeResponse(frame, BUSY));
    }
  }

  onRefusal(messageId: string, problem: Problem): void {
    if (this.sender.pending.refuse(messageId, problem) || this.streams.refuse(messageId, problem))
      return;
    this.refusals.report(messageId, problem);
  }

  private async handle(frame: Incoming, message: Delivery): Promise<void> {
    const handler = this.handlers.find(message);
    let payload: unknown;
    try {
      payload = handler ? await handler(message) : failurePayload(UNKNOWN_METHOD);
    } catch (error) {
      if (message.isAborted) return;
      payload = failurePayload(this.handlers.failureOf(message, error));
    }
    if (frame.type === "event") return;
    const response = this.encodeResponse(frame, payload);
    const isWritten = await new Promise((settle) =>
      this.sender.outbox.put({ frame: response, settle }),
    );
    if (!isWritten) this.log.discard("unsent_response", `${message}`);
  }

  private encodeResponse(request: Incoming, payload: unknown): Encoded {
    const messageId = newUuid();
    this.refusals.remember(messageId, null);
    try {
      return this.sender.encodeResponse(request, payload, messageId);
    } catch (error) {
      const message = `the handler ran, but its response cannot be sent: ${(error as Error).message}`;
      this.log.warn(`${request.method}: ${message}`);
      return this.sender.encodeResponse(
        request,
        failurePayload({ code: "invalid_response", message }),
        messageId,
      );
    }
  }
}
