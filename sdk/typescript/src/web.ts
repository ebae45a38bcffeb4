/** The network of React Native and of an Electron renderer: a standard `WebSocket` and `fetch`. */

import { isFromBridge } from "./internal/reconnect.js";
import type {
  HttpHeaders,
  HttpRequest,
  HttpResponse,
  Network,
  Socket,
  SocketEvents,
} from "./network.js";

/** The platform's own `WebSocket` and `fetch`. Each platform declares their types differently. */
export interface WebGlobals {
  WebSocket: new (url: string) => unknown;
  fetch: (url: string) => Promise<unknown>;
}

interface WebSocket {
  send(text: string): void;
  close(code: number): void;
  onopen: () => void;
  onmessage: (event: { data: unknown }) => void;
  onclose: (event: { code?: number }) => void;
}

type WebSocketClass = new (url: string, protocols?: null, options?: object) => WebSocket;

type Fetch = (
  url: string,
  options: object,
) => Promise<{
  status: number;
  headers: { get(name: string): string | null };
  text(): Promise<string>;
}>;

/** For React Native. Without a `cookie` option, the app's cookie store supplies the login. */
export function reactNativeNetwork(globals: WebGlobals): Network {
  return new WebNetwork(globals, true);
}

/** For an Electron renderer. A page cannot set a cookie header, so its session supplies the login. */
export function rendererNetwork(globals: WebGlobals): Network {
  return new WebNetwork(globals, false);
}

class WebNetwork implements Network {
  constructor(
    private readonly globals: WebGlobals,
    private readonly isNative: boolean,
  ) {}

  connect(url: string, headers: HttpHeaders, events: SocketEvents): Socket {
    const WebSocket = this.globals.WebSocket as WebSocketClass;
    const socket = this.isNative ? new WebSocket(url, null, { headers }) : new WebSocket(url);
    const attempt = new AbortController();
    let hasOpened = false;
    socket.onopen = () => {
      hasOpened = true;
      events.opened();
    };
    socket.onmessage = ({ data }) => events.message(String(data));
    socket.onclose = ({ code }) => {
      if (hasOpened) events.closed(code ?? 1006);
      else if (!attempt.signal.aborted) void this.explain(url, headers, attempt.signal, events);
    };
    return {
      send: (text) => socket.send(text),
      close: () => socket.close(1000),
      abort: () => {
        attempt.abort();
        socket.close(1000);
      },
    };
  }

  async request({ url, ...request }: HttpRequest): Promise<HttpResponse> {
    // React Native would add its stored cookies to ours, or put them in its place.
    const credentials = this.isNative && "Cookie" in request.headers ? "omit" : "include";
    const fetch = this.globals.fetch as Fetch;
    const response = await fetch(url, { ...request, credentials, redirect: "manual" });
    const retryAfter = response.headers.get("Retry-After") ?? undefined;
    return { status: response.status, retryAfter, body: await response.text() };
  }

  /**
   * A WebSocket hides the status of a refused upgrade, so ask again without upgrading. The bridge
   * checks the login and the `Origin` as it did for the socket, and answers 400 if both are good.
   */
  private async explain(
    socketUrl: string,
    login: HttpHeaders,
    signal: AbortSignal,
    events: SocketEvents,
  ): Promise<void> {
    const url = socketUrl.replace(/^ws/, "http");
    // React Native gives a socket its own origin, but gives `fetch` none.
    const headers = this.isNative ? { ...login, Origin: url.split("/", 3).join("/") } : login;
    try {
      const response = await this.request({ method: "GET", url, headers, signal });
      if (response.status === 400 && isFromBridge(response)) {
        events.failed("the login is valid, but the WebSocket did not open");
      } else {
        events.refused(response);
      }
    } catch (error) {
      // A page may not read any answer to an untrusted origin, so that looks like a dead network.
      const hint = "; if the network works, add this page's origin to BRIDGE_ALLOWED_ORIGINS";
      events.failed((error as Error).message + (this.isNative ? "" : hint));
    }
  }
}
