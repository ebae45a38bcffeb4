/** Encodes the frames that an agent sends and decodes those it gets, checking both. */

import { NotDelivered, type Problem, RemoteError } from "../errors.js";
import type { Endpoint, Limits, Payload } from "../types.js";
import { camelCase, isObject, parseObject, stringifyObject, utf8Length } from "./json.js";
import { isMessageId, isMethod, isUuid } from "./rules.js";

/** The bridge adds `source` and `routed_at`, and the message must still fit in a frame. */
const STAMP_BYTES = ',"source":"","routed_at":'.length + 36 + 13;

export type Header = { messageId: string; target: string } & (
  | { type: "event" | "request"; method: string }
  | { type: "response"; replyTo: string }
);

/** JSON text, and its size in UTF-8. Counting that is slow for a long text, so it is done once. */
export interface Encoded {
  text: string;
  bytes: number;
}

export function measure(text: string): Encoded {
  return { text, bytes: utf8Length(text) };
}

interface Routed {
  messageId: string;
  source: string;
  payload: Payload;
}

export interface Incoming extends Routed {
  type: "event" | "request";
  method: string;
  routedAt: number;
  /** The length of its frame. */
  size: number;
}

export interface Response extends Routed {
  type: "response";
  replyTo: string;
}

export interface Heartbeat {
  intervalMs: number;
  timeoutMs: number;
}

export interface Welcome {
  type: "welcome";
  protocolVersion: unknown;
  heartbeat: Heartbeat;
  limits: Limits;
}

export type Frame =
  | Incoming
  | Response
  | Welcome
  | { type: "snapshot"; endpoints: Endpoint[] }
  | { type: "error"; problem: Problem; replyTo: string | undefined };

/** Throws `NotDelivered` if the bridge's own check would refuse the message. */
export function encodeMessage(header: Header, payload: unknown, limit: number): Encoded {
  const text = stringifyObject(payload ?? {});
  return encodeJson(header, text === undefined ? undefined : measure(text), limit);
}

/** Like `encodeMessage`, for a payload that is JSON text already. */
export function encodeJson(header: Header, payload: Encoded | undefined, limit: number): Encoded {
  const { type, messageId, target } = header;
  const refusal = (message: string, code = "invalid_message") =>
    new NotDelivered({ code, message, retryable: false }, messageId);
  if (!isMessageId(messageId)) throw refusal("message_id must be a version 4 UUID");
  if (!isUuid(target)) throw refusal("target must be a machine id");
  if (type !== "response" && !isMethod(header.method)) {
    throw refusal("method must match [a-z][a-z0-9._-]{0,127}");
  }
  if (payload === undefined) throw refusal("payload must be a JSON object");
  // None of these fields can hold a character that needs an escape.
  const link =
    type === "response" ? `"reply_to":"${header.replyTo}"` : `"method":"${header.method}"`;
  const start = `{"type":"${type}","message_id":"${messageId}","target":"${target}",${link},"payload":`;
  const bytes = start.length + payload.bytes + 1;
  if (bytes + STAMP_BYTES > limit) {
    throw refusal(`the message exceeds the frame limit of ${limit} bytes`, "payload_too_large");
  }
  return { text: `${start}${payload.text}}`, bytes };
}

/** Returns undefined for a frame that is invalid, or is addressed to another endpoint. */
export function decodeFrame(text: string, machineId: string): Frame | undefined {
  const fields = parseObject(text);
  switch (fields?.type) {
    case "event":
    case "request":
    case "response":
      return fields.target === machineId ? decodeMessage(fields, text.length) : undefined;
    case "welcome": {
      const { protocol_version: protocolVersion, heartbeat, limits } = fields;
      if (!isObject(heartbeat) || !isObject(limits)) return undefined;
      return {
        type: "welcome",
        protocolVersion,
        heartbeat: camelCase(heartbeat),
        limits: camelCase(limits),
      };
    }
    case "directory.snapshot": {
      const { endpoints } = fields;
      if (!Array.isArray(endpoints) || !endpoints.every(isObject)) return undefined;
      return { type: "snapshot", endpoints: endpoints.map(camelCase<Endpoint>) };
    }
    case "error": {
      if (!isObject(fields.error)) return undefined;
      const replyTo = typeof fields.reply_to === "string" ? fields.reply_to : undefined;
      return { type: "error", problem: camelCase(fields.error), replyTo };
    }
    default:
      return undefined;
  }
}

function decodeMessage(fields: Payload, size: number): Incoming | Response | undefined {
  const { type, message_id: messageId, source, payload, method, reply_to: replyTo } = fields;
  if (!isMessageId(messageId) || !isUuid(source) || !isObject(payload)) return undefined;
  if (type === "response") {
    return isMessageId(replyTo)
      ? ({ type, messageId, source, payload, replyTo } as Response)
      : undefined;
  }
  if (!isMethod(method)) return undefined;
  return { type, messageId, source, payload, method, routedAt: fields.routed_at, size } as Incoming;
}

export interface Failure {
  code: string;
  message: string;
}

export function isFailure(value: unknown): value is Failure {
  return isObject(value) && typeof value.code === "string" && typeof value.message === "string";
}

/** The protocol has no failure response. The convention is a payload with this one key. */
export function failurePayload(failure: Failure): Payload {
  return { agent_error: failure };
}

export function throwIfFailure(payload: Payload): Payload {
  const failure = payload.agent_error;
  if (isFailure(failure) && Object.keys(payload).length === 1) {
    throw new RemoteError(failure.code, failure.message);
  }
  return payload;
}
