// React Native's WebSocket and fetch, as far as a program can tell, on top of Node's sockets.
import { nodeNetwork } from "monkeycode-bridge-client/node";
import NodeSocket from "ws";

/** Removes what React Native's Hermes lacks. */
export function becomeHermes(): void {
  for (const name of ["crypto", "TextEncoder", "TextDecoder", "URL", "structuredClone"]) {
    Reflect.deleteProperty(globalThis, name);
  }
  for (const name of ["any", "timeout", "abort"]) Reflect.deleteProperty(AbortSignal, name);
  for (const name of ["throwIfAborted", "reason"])
    Reflect.deleteProperty(AbortSignal.prototype, name);
}

/** Whatever host the app names, the traffic goes to `address` on loopback. */
export function phoneGlobals(os: "ios" | "android", address: string) {
  const local = (url: string) => url.replace(/^\w+:\/\/[^/]+/, address);

  /** It sends its own origin, hides HTTP statuses and pongs, and has no `bufferedAmount`. */
  class WebSocket {
    onopen?: () => void;
    onmessage?: (event: { data: string }) => void;
    onclose?: (event: { code: number }) => void;
    readonly #socket: NodeSocket;

    constructor(url: string, _protocols?: null, options?: { headers: Record<string, string> }) {
      const origin = url.replace(/^ws/, "http").split("/", 3).join("/");
      let hasOpened = false;
      this.#socket = new NodeSocket(local(url), {
        headers: options?.headers,
        origin: os === "android" && !/:\d+$/.test(origin) ? `${origin}:443` : origin,
      })
        .on("open", () => {
          hasOpened = true;
          this.onopen?.();
        })
        .on("message", (data) => this.onmessage?.({ data: data.toString() }))
        .on("error", () => {})
        .on("close", (code) => {
          this.onclose?.({ code: os === "ios" && hasOpened && code === 1006 ? 1001 : code });
        });
    }

    send(text: string): void {
      this.#socket.send(text);
    }

    close(code: number): void {
      this.#socket.close(code);
    }
  }

  async function fetch(url: string, options?: object) {
    const { method, headers, body, signal } = options as Record<string, never>;
    const response = await nodeNetwork().request({
      method,
      url: local(url),
      headers,
      body,
      signal,
    });
    return {
      status: response.status,
      headers: { get: (name: string) => (name === "Retry-After" && response.retryAfter) || null },
      text: async () => response.body,
    };
  }

  return { WebSocket, fetch };
}
