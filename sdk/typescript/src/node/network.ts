/** The network of Node: `ws` for the socket, and `node:https` for the management calls. */

import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import type { Duplex } from "node:stream";
import WebSocket from "ws";
import { Misconfigured } from "../errors.js";
import { MAX_FRAME_BYTES } from "../internal/rules.js";
import type {
  HttpHeaders,
  HttpRequest,
  HttpResponse,
  Network,
  Socket,
  SocketEvents,
} from "../network.js";
import { expandHome } from "./storage.js";

/** The list of a user's endpoints, which is the largest answer, stays well under this. */
const MAX_BODY_LENGTH = 16 * 1024 * 1024;

export interface NodeNetworkOptions {
  /** A PEM file of CAs to trust in place of Node's. The default is `BRIDGE_CA_FILE`. */
  caFile?: string | undefined;
  /** An `https.Agent` for TLS connections, such as one that goes through a proxy. */
  httpsAgent?: object | undefined;
}

export function nodeNetwork({ caFile, httpsAgent }: NodeNetworkOptions = {}): Network {
  const ca = readCa(caFile ?? process.env.BRIDGE_CA_FILE?.trim());
  const tls = { ca, agent: httpsAgent as https.Agent | undefined };
  // A plain connection never gets the agent, since a proxy would see its cookie.
  const optionsFor = (url: string) => (/^(https|wss):/.test(url) ? tls : {});
  return {
    connect: (url, headers, events) => connect(url, headers, events, optionsFor(url)),
    request: (call) => request(call, optionsFor(call.url)),
  };
}

function connect(url: string, headers: HttpHeaders, events: SocketEvents, options: object): Socket {
  const socket = new WebSocket(url, {
    ...options,
    headers,
    perMessageDeflate: false,
    maxPayload: MAX_FRAME_BYTES,
  });
  let tcp: Duplex | undefined;
  let hasOpened = false;
  const fail = (error: Error) => events.failed(describe(error));
  socket.on("unexpected-response", (_, response) => read(response).then(events.refused, fail));
  socket.on("upgrade", (response) => {
    tcp = response.socket;
  });
  socket.on("open", () => {
    hasOpened = true;
    tcp?.on("data", events.activity);
    events.opened();
  });
  socket.on("message", (data) => events.message(data.toString()));
  socket.on("pong", (data) => events.pong(data.toString()));
  socket.on("error", (error) => hasOpened || fail(error)); // Once it is open, a close follows.
  socket.on("close", (code) => events.closed(code));
  return {
    send(text) {
      // All that is sent in one turn of the event loop shares one system call.
      if (tcp && !tcp.writableCorked) {
        tcp.cork();
        process.nextTick(() => tcp?.uncork());
      }
      socket.send(text);
    },
    ping: (data) => socket.ping(data),
    close: () => socket.close(1000),
    abort: () => socket.terminate(),
  };
}

function request({ url, body, ...call }: HttpRequest, options: object): Promise<HttpResponse> {
  return new Promise((resolve, reject) => {
    (url.startsWith("https:") ? https : http)
      .request(url, { ...options, ...call }, (response) => resolve(read(response)))
      .on("error", (error) => reject(new Error(describe(error))))
      .end(body);
  });
}

async function read(response: http.IncomingMessage): Promise<HttpResponse> {
  let body = "";
  for await (const text of response.setEncoding("utf8")) {
    body += text;
    if (body.length > MAX_BODY_LENGTH) break;
  }
  return { status: response.statusCode ?? 0, retryAfter: response.headers["retry-after"], body };
}

function describe({ message, code = "" }: NodeJS.ErrnoException): string {
  const hint = /CERT|SIGNATURE/.test(code) ? "; name a private CA in BRIDGE_CA_FILE" : "";
  return (message || code) + hint;
}

function readCa(file: string | undefined): string | undefined {
  if (!file) return undefined;
  let pem: string;
  try {
    pem = readFileSync(expandHome(file), "utf8");
  } catch (error) {
    throw new Misconfigured(`caFile (BRIDGE_CA_FILE) cannot be read: ${(error as Error).message}`);
  }
  if (pem.includes("CERTIFICATE-----")) return pem;
  throw new Misconfigured("caFile (BRIDGE_CA_FILE) must hold a PEM certificate");
}
