// The WebSocket and fetch of a page, as in an Electron renderer, on top of Node's.
import NodeSocket from "ws";

/** The page cannot set headers. Its session adds the cookie, and CORS hides answers from it. */
export function pageGlobals(origin: string, cookie: string) {
  const login = { Cookie: `monkeycode_ai_session=${cookie}` };

  class WebSocket extends NodeSocket {
    constructor(url: string) {
      super(url, { origin, headers: login });
      this.on("error", () => {});
    }
  }

  async function pageFetch(url: string, options?: RequestInit) {
    const headers = { Origin: origin, ...(options?.credentials === "include" && login) };
    const response = await fetch(url, { ...options, headers });
    if (response.headers.get("Access-Control-Allow-Origin") === origin) return response;
    throw new TypeError("Failed to fetch");
  }

  return { WebSocket, fetch: pageFetch };
}
