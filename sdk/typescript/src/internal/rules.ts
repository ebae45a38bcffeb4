/** The protocol's fixed names and limits, and the forms of its identifiers. */

export const PROTOCOL_VERSION = 1;
export const API_PATH = "/api/v1/endpoints";
export const SESSION_COOKIE = "monkeycode_ai_session";
export const MAX_FRAME_BYTES = 262_144;
/** Methods that begin with this carry streams, and never reach a handler. */
export const STREAM_PREFIX = "agent.stream.";

const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;
const MESSAGE_ID = /^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/i;
const METHOD = /^[a-z][a-z0-9._-]{0,127}$/;

const matches = (pattern: RegExp) => (value: unknown) =>
  typeof value === "string" && pattern.test(value);

export const isUuid = matches(UUID);
export const isMessageId = matches(MESSAGE_ID);
export const isMethod = matches(METHOD);

/** A version 4 UUID. React Native has no `crypto`, and ids need only be unique, not secret. */
export function newUuid(): string {
  const { crypto } = globalThis as { crypto?: { randomUUID?(): string } };
  if (crypto?.randomUUID) return crypto.randomUUID();
  return "xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx".replace(/[xy]/g, (place) => {
    const digit = Math.floor(Math.random() * 16);
    return (place === "x" ? digit : 8 + (digit % 4)).toString(16);
  });
}
