/** What the library needs from its platform. `web.ts` and `node/` implement it. */

export interface Network {
  /** Opens a WebSocket, and reports to `events` later, never during this call. */
  connect(url: string, headers: HttpHeaders, events: SocketEvents): Socket;
  /** Makes one HTTP request. It rejects only if no response came. */
  request(request: HttpRequest): Promise<HttpResponse>;
}

export interface Socket {
  send(text: string): void;
  /** Sends a WebSocket ping. Leave it out where the platform does not report pongs. */
  ping?(data: string): void;
  /** Starts the closing handshake, with code 1000. */
  close(): void;
  /** Gives the socket up at once. Whatever it reports afterwards is ignored. */
  abort(): void;
}

export interface SocketEvents {
  opened(): void;
  /** The upgrade got this HTTP response instead. */
  refused(response: HttpResponse): void;
  /** The socket did not open, for another reason. */
  failed(why: string): void;
  message(text: string): void;
  pong(data: string): void;
  /** Some bytes arrived, such as a ping or part of a message. Reporting this is optional. */
  activity(): void;
  closed(code: number): void;
}

export type HttpHeaders = Record<string, string>;

export interface HttpRequest {
  method: string;
  url: string;
  headers: HttpHeaders;
  body?: string | undefined;
  signal: AbortSignal;
}

export interface HttpResponse {
  status: number;
  /** The value of the `Retry-After` header. */
  retryAfter: string | undefined;
  body: string;
}

/** Keeps the machine id. `AsyncStorage` and `localStorage` fit as they are. */
export interface Storage {
  getItem(key: string): string | null | Promise<string | null>;
  setItem(key: string, value: string): void | Promise<void>;
}
