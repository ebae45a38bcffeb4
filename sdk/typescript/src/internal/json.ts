/** Small helpers for JSON text and values. */

import type { Payload } from "../types.js";

export function isObject(value: unknown): value is Payload {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Returns undefined unless the text is one JSON object. */
export function parseObject(text: string): Payload | undefined {
  try {
    const value: unknown = JSON.parse(text);
    return isObject(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** Returns undefined unless the value can be written as a JSON object. */
export function stringifyObject(value: unknown): string | undefined {
  // A Map or a Promise would be written as `{}`, and its content would be lost unnoticed.
  if (Object.prototype.toString.call(value) !== "[object Object]") return undefined;
  try {
    const text = JSON.stringify(value);
    return text.startsWith("{") ? text : undefined;
  } catch {
    return undefined;
  }
}

/** Renames the bridge's own fields, such as `machine_id` to `machineId`. Never use it on a payload. */
export function camelCase<T>(fields: object): T {
  const rename = (name: string) => name.replace(/_(.)/g, (_, next: string) => next.toUpperCase());
  return Object.fromEntries(
    Object.entries(fields).map(([name, value]) => [rename(name), value]),
  ) as T;
}

/** The size of JSON text in UTF-8. Older versions of React Native have no `TextEncoder`. */
export function utf8Length(text: string): number {
  let bytes = text.length;
  const first = text.search(/[\u0080-\uffff]/);
  if (first < 0) return bytes;
  for (let index = first; index < text.length; index++) {
    const unit = text.charCodeAt(index);
    const isSurrogate = unit >= 0xd800 && unit <= 0xdfff; // A pair of them takes four bytes.
    if (unit >= 0x80) bytes += unit < 0x800 || isSurrogate ? 1 : 2;
  }
  return bytes;
}
