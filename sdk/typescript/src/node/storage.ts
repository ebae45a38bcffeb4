/** Keeps a machine id in the same file as the Python client does. */

import { randomUUID } from "node:crypto";
import fs from "node:fs/promises";
import os from "node:os";
import path from "node:path";
import { Misconfigured } from "../errors.js";
import type { Storage } from "../network.js";

const APP_NAME = /^[\p{L}\p{N}_][\p{L}\p{N}_ .-]{0,59}$/u;

/** Storage for one value, in `<app>.machine-id`, which only its owner can read. */
export function fileStorage(app: string, folder: string = clientFolder()): Storage {
  if (!APP_NAME.test(app)) {
    throw new Misconfigured("an app's name is up to 60 letters, digits, spaces, dots and hyphens");
  }
  const file = path.join(folder, `${app}.machine-id`);
  const allowOnly = (expected: string) => (error: NodeJS.ErrnoException) => {
    if (error.code === expected) return null;
    throw new Misconfigured(
      `cannot keep a machine id in ${folder}: ${error.code}; set BRIDGE_CLIENT_DIR`,
    );
  };
  return {
    getItem: () => fs.readFile(file, "utf8").catch(allowOnly("ENOENT")),
    async setItem(_key, value) {
      await create(file, `${value}\n`).catch(allowOnly("EEXIST"));
    },
  };
}

/** A hard link is atomic and never overwrites, so the first of two simultaneous runs decides. */
async function create(file: string, text: string): Promise<void> {
  await fs.mkdir(path.dirname(file), { recursive: true, mode: 0o700 });
  const draft = `${file}.${randomUUID()}`;
  try {
    await fs.writeFile(draft, text, { mode: 0o600, flush: true });
    await fs.link(draft, file);
  } finally {
    await fs.rm(draft, { force: true });
  }
}

function clientFolder(): string {
  const chosen = process.env.BRIDGE_CLIENT_DIR?.trim();
  return chosen ? expandHome(chosen) : path.join(dataFolder(), "monkeycode-bridge", "client");
}

function dataFolder(): string {
  const { LOCALAPPDATA, XDG_DATA_HOME } = process.env;
  if (process.platform === "win32") return LOCALAPPDATA || expandHome("~/AppData/Local");
  if (process.platform === "darwin") return expandHome("~/Library/Application Support");
  return XDG_DATA_HOME?.trim() || expandHome("~/.local/share");
}

export function expandHome(file: string): string {
  return file.replace(/^~(?=$|[/\\])/, () => os.homedir());
}
