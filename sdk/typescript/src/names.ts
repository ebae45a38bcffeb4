/** Finds an endpoint by name, and makes text from other devices safe to print. */

import { UnknownTarget } from "./errors.js";
import type { Endpoint } from "./types.js";

// C0 and C1 controls, bidi controls, line separators and lone surrogates.
// biome-ignore lint/suspicious/noControlCharactersInRegex: finding them is the purpose.
const UNSAFE = /[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]/gu;

/** Replaces control characters with JSON escapes, so that the text cannot control a terminal. */
export function printable(text: string): string {
  return text.replace(UNSAFE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/**
 * Returns the one endpoint with this machine id, or else this display name or id prefix.
 * Throws `UnknownTarget`. A name that is also a prefix of another endpoint's id is ambiguous.
 */
export function findEndpoint<E extends Endpoint>(endpoints: readonly E[], name: string): E {
  const wanted = fold(name);
  const exact = endpoints.find((each) => each.machineId === wanted);
  if (exact) return exact;
  const found = endpoints.filter(
    (each) => wanted && (fold(each.displayName) === wanted || each.machineId.startsWith(wanted)),
  );
  if (!found[0] || found.length > 1) throw new UnknownTarget(name, found);
  return found[0];
}

/** Removes differences of case, Unicode form and spacing. Upper case first makes ß equal to ss. */
function fold(name: string): string {
  return printable(name.trim()).normalize("NFKC").toUpperCase().toLowerCase().replace(/\s+/g, " ");
}
