/** The values that a program gets from the library. Times are Unix milliseconds. */

/** A JSON object. What arrives comes from another device, so check it before you trust it. */
export type Payload = Record<string, unknown>;

export type State = "connecting" | "online" | "reconnecting" | "stopped";

export type Platform = "macos" | "windows" | "linux" | "ios" | "android";

/** An event, a request or the opening of a stream, as its handler gets it. */
export interface Message<P = Payload> {
  readonly type: "event" | "request" | "stream";
  /** The sender's machine id. Only the bridge can set it. */
  readonly source: string;
  readonly method: string;
  readonly messageId: string;
  readonly routedAt: number;
  readonly payload: P;
  /** Aborts when the handler should stop: the agent is closing, or a stream's reader has gone. */
  readonly signal: AbortSignal;
}

export interface Endpoint {
  readonly machineId: string;
  readonly deviceName: string;
  readonly platform: Platform;
  readonly osVersion: string;
  readonly arch: string;
  readonly clientVersion: string;
  readonly alias: string | null;
  readonly displayName: string;
  readonly protocolVersion: number;
  readonly online: boolean;
  readonly lastSeenAt: number | null;
}

export interface ManagedEndpoint extends Endpoint {
  readonly status: "active" | "revoked";
  readonly createdAt: number;
  readonly updatedAt: number;
}

export interface RevokedEndpoint extends ManagedEndpoint {
  /** Show this to the user: the device's login stays valid. */
  readonly notice: string;
}

/** The limits that the bridge announces. Rates are per second. */
export interface Limits {
  readonly maxFrameBytes: number;
  readonly maxEndpoints: number;
  readonly endpointMessageRate?: number;
  readonly endpointByteRate?: number;
  readonly userMessageRate?: number;
  readonly userByteRate?: number;
  readonly burstSeconds?: number;
  readonly queueMessages?: number;
  readonly queueBytes?: number;
}

export interface Abortable {
  signal?: AbortSignal | undefined;
}

/** It returns the response's payload, or nothing for `{}`. */
// biome-ignore lint/suspicious/noConfusingVoidType: a handler without `return` must fit.
export type RequestHandler<P = Payload> = (request: Message<P>) => Awaitable<object | void>;

/** The source's next event waits until a returned promise has settled. */
export type EventHandler<P = Payload> = (event: Message<P>) => unknown;

/** It is usually an `async function*`. */
export type StreamHandler<P = Payload> = (
  request: Message<P>,
) => AsyncIterable<object> | Iterable<object>;

type Awaitable<T> = T | Promise<T>;
