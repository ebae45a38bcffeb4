/** The endpoint library and the management client. It runs on any platform. */

export {
  Agent,
  type AgentOptions,
  type RequestOptions,
  type SendOptions,
  type StreamOptions,
  type Target,
} from "./agent.js";
export * from "./errors.js";
export type { AccessOptions } from "./internal/access.js";
export type { Backoff } from "./internal/reconnect.js";
export { Management } from "./management.js";
export { findEndpoint, printable } from "./names.js";
export type * from "./network.js";
export type * from "./types.js";
export { reactNativeNetwork, rendererNetwork, type WebGlobals } from "./web.js";
