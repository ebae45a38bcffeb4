/** An installation's identity: its stored machine id, and the profile in its hello. */

import { Misconfigured } from "../errors.js";
import type { Storage } from "../network.js";
import type { Platform } from "../types.js";
import { isUuid, newUuid } from "./rules.js";

const VERSION = "0.2.0";
const STORAGE_KEY = "monkeycode-bridge.machine-id";
const PLATFORMS = ["macos", "windows", "linux", "ios", "android"];
// With the `u` flag, the range matches only lone surrogates.
const UNSTORABLE = /[\0\ud800-\udfff]/u;

export interface IdentityOptions {
  /** Where the machine id is kept. */
  storage?: Storage | undefined;
  /** For a program that keeps its own machine id. It takes the place of `storage`. */
  machineId?: string | undefined;
  deviceName: string;
  platform: Platform;
  osVersion?: string | undefined;
  arch?: string | undefined;
  /** Your app's version, as other endpoints see it. The default is this library's. */
  clientVersion?: string | undefined;
}

/** Returns the profile as the hello holds it. Throws for one that the bridge would refuse. */
export function readProfile(options: IdentityOptions): object {
  const { deviceName, platform, osVersion = "", arch = "", clientVersion = VERSION } = options;
  const profile = {
    device_name: checkText("deviceName", deviceName, 255),
    platform,
    os_version: checkText("osVersion", osVersion, 128),
    arch: checkText("arch", arch, 128),
    client_version: checkText("clientVersion", clientVersion, 128),
  };
  if (!deviceName.trim()) throw new Misconfigured("deviceName must not be blank");
  if (!PLATFORMS.includes(platform)) {
    throw new Misconfigured(`platform must be one of ${PLATFORMS.join(", ")}`);
  }
  return profile;
}

export async function loadMachineId({ machineId, storage }: IdentityOptions): Promise<string> {
  if (machineId !== undefined) {
    if (!isUuid(machineId)) throw new Misconfigured("machineId must be a hyphenated UUID");
    return machineId.toLowerCase();
  }
  if (!storage) throw new Misconfigured("an agent needs either storage or a machineId");
  if ((await storage.getItem(STORAGE_KEY)) == null) await storage.setItem(STORAGE_KEY, newUuid());
  // Reading it back gives two simultaneous first runs the same id.
  const stored = (await storage.getItem(STORAGE_KEY))?.trim() ?? "";
  if (!isUuid(stored)) {
    throw new Misconfigured("the stored machine id is damaged; delete it to become a new endpoint");
  }
  return stored.toLowerCase();
}

function checkText(name: string, value: unknown, limit: number): string {
  if (typeof value === "string" && [...value].length <= limit && !UNSTORABLE.test(value))
    return value;
  throw new Misconfigured(
    `${name} must be a string of at most ${limit} characters, without NUL or lone surrogates`,
  );
}
