/** Reads and checks the bridge's URL and the login cookie. React Native's `URL` cannot parse. */

import { Misconfigured } from "../errors.js";
import type { HttpHeaders, Network } from "../network.js";
import { API_PATH, SESSION_COOKIE } from "./rules.js";

export interface AccessOptions {
  /** A base URL or the full connect path; `http`, `https`, `ws` or `wss`. */
  url: string;
  /** The value of `monkeycode_ai_session`. Leave it out if the platform's cookie store has it. */
  cookie?: string | undefined;
  network: Network;
}

const URL =
  /^(?:http|ws)(s?):\/\/(\[[0-9a-f:.]+\]|[^\s/:?#@\\[\]]+)(?::(\d+))?(\/[^?#]*)?(?:#.*)?$/i;
const LOOPBACK = /^(localhost|127(\.\d{1,3}){3}|\[::1\])$/i;
const API_SUFFIX = new RegExp(`(${API_PATH}(/connect)?)?/*$`);
const NAMED_COOKIE = new RegExp(`(?:^|[\\s;:])${SESSION_COOKIE}\\s*=([^;]*)`);
const COOKIE_VALUE = /^[\w.~+/%-]{1,4096}={0,2}$/;

export class Access {
  readonly network: Network;
  readonly apiUrl: string;
  readonly socketUrl: string;
  /** A new cookie replaces this object, so a connection can tell whether its own is the latest. */
  headers: HttpHeaders = {};

  constructor({ url, cookie, network }: AccessOptions) {
    this.network = network;
    this.apiUrl = readUrl(unquote(url ?? "")) + API_PATH;
    this.socketUrl = `${this.apiUrl.replace(/^http/, "ws")}/connect`;
    this.setCookie(cookie);
    hide(this, "headers");
  }

  setCookie(cookie: string | undefined): void {
    if (cookie === undefined) {
      this.headers = {};
      return;
    }
    const value = unquote(NAMED_COOKIE.exec(unquote(cookie))?.[1] ?? cookie);
    if (!COOKIE_VALUE.test(value)) {
      throw new Misconfigured(`cookie (BRIDGE_COOKIE) must be the value of ${SESSION_COOKIE}`);
    }
    this.headers = { Cookie: `${SESSION_COOKIE}=${value}` };
  }
}

/** Keeps a field that holds the cookie out of `console.log` and `JSON.stringify`. */
export function hide(owner: object, field: string): void {
  Object.defineProperty(owner, field, { enumerable: false });
}

function readUrl(url: string): string {
  const [, secure, host, port, path = ""] = URL.exec(url) ?? [];
  if (!host || (port && !(Number(port) >= 1 && Number(port) <= 65535))) {
    throw new Misconfigured(
      "url (BRIDGE_URL) must look like https://monkeycode.example.com, without a user name or a query",
    );
  }
  if (!secure && !LOOPBACK.test(host)) {
    throw new Misconfigured(
      "url (BRIDGE_URL) must begin https:// or wss://, except on loopback: " +
        "a plain connection would expose the cookie",
    );
  }
  const prefix = path.replace(API_SUFFIX, "").replace(/[^%]+/g, encodeURI);
  return `${secure ? "https" : "http"}://${host}${port ? `:${port}` : ""}${prefix}`;
}

function unquote(text: string): string {
  return text.replace(/^[\s"']+|[\s"';]+$/g, "");
}
