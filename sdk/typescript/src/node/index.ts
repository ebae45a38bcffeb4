/** The ready set for Node and for Electron's main process. It needs the package `ws`. */

import os from "node:os";
import type { AgentOptions } from "../agent.js";
import type { Platform } from "../types.js";
import { type NodeNetworkOptions, nodeNetwork } from "./network.js";
import { fileStorage } from "./storage.js";

export { fileStorage, type NodeNetworkOptions, nodeNetwork };

const PLATFORMS: Record<string, Platform> = {
  darwin: "macos",
  win32: "windows",
  android: "android",
};

/**
 * Options for an `Agent` or a `Management`, from the environment and the system.
 * `app` names the installation: each name has its own machine id on this computer.
 */
export function nodeOptions(app: string, network: NodeNetworkOptions = {}): AgentOptions {
  return {
    url: process.env.BRIDGE_URL ?? "",
    cookie: process.env.BRIDGE_COOKIE ?? "",
    network: nodeNetwork(network),
    storage: fileStorage(app),
    deviceName: os.hostname().trim() || "unnamed",
    platform: PLATFORMS[process.platform] ?? "linux",
    osVersion: os.release().slice(0, 128),
    arch: os.arch(),
  };
}
