/** `Agent`: an endpoint that sends messages, runs handlers, and reconnects by itself. */

import type { NotDelivered, Stopped, Unreachable } from "./errors.js";
import { hide } from "./internal/access.js";
import { Connector, type ConnectorOptions } from "./internal/connector.js";
import { Exchange } from "./internal/exchange.js";
import { loadMachineId } from "./internal/identity.js";
import { type Discard, Log } from "./internal/log.js";
import { isUuid, newUuid } from "./internal/rules.js";
import type { Call } from "./internal/sender.js";
import { nextTurn, throwIfAborted } from "./internal/waiting.js";
import { findEndpoint } from "./names.js";
import type {
  Abortable,
  Endpoint,
  EventHandler,
  Limits,
  Payload,
  RequestHandler,
  State,
  StreamHandler,
} from "./types.js";

/** This is longer than the bridge may take to answer a close. */
const CLOSE_TIMEOUT_MS = 5000;

/** An endpoint, or its machine id, id prefix or display name. */
export type Target = Endpoint | string;

export interface AgentOptions extends ConnectorOptions {
  /** How long a request may take. The default is 30 s. */
  timeoutMs?: number | undefined;
  /** Timeouts for single methods, such as `{ "build.run": 600_000 }`. */
  timeoutsMs?: Record<string, number> | undefined;
  /** Gets the library's warnings, which hold no payload. The default is `console.warn`. */
  log?: ((message: string) => void) | undefined;
}

export interface SendOptions extends Abortable {
  messageId?: string | undefined;
}

export interface RequestOptions extends SendOptions {
  timeoutMs?: number | undefined;
}

export interface StreamOptions extends Abortable {
  /** How long the opening may take. The stream itself may last for any time. */
  timeoutMs?: number | undefined;
}

/** One endpoint, connected from `start` until `close`. Register its handlers first. */
export class Agent {
  private readonly exchange: Exchange;
  private readonly connector: Connector;
  private readonly timeoutsMs: Map<string, number>;
  private hasStarted = false;
  private closing: Promise<boolean> | undefined;

  /** Throws `Misconfigured`. */
  constructor(private readonly options: AgentOptions) {
    hide(this, "options");
    this.exchange = new Exchange(new Log(options.log));
    this.connector = new Connector(options, this.exchange);
    this.timeoutsMs = new Map(Object.entries(options.timeoutsMs ?? {}));
  }

  // Starting and stopping.

  /** Connects, and resolves once the first directory snapshot has arrived. */
  async start({ signal }: Abortable = {}): Promise<void> {
    if (this.hasStarted) throw new Error("an Agent can be started only once");
    this.hasStarted = true;
    try {
      this.connector.start(await loadMachineId(this.options));
      await this.waitFor(() => this.connections, { signal });
    } catch (error) {
      if (this.state !== "stopped") await this.close();
      throw error;
    }
  }

  /**
   * Aborts the handlers' signals, ends the waiting calls, and closes normally. Resolves to whether
   * the bridge confirmed that. Rejects with `NotDelivered` if a refused event is still unreported.
   * First, streams whose handler has ended get up to `timeoutMs` to deliver their last items.
   */
  async close({ timeoutMs = CLOSE_TIMEOUT_MS } = {}): Promise<boolean> {
    this.closing ??= this.shutDown(timeoutMs);
    const isConfirmed = await this.closing;
    this.exchange.refusals.throwAny();
    return isConfirmed;
  }

  /** Call this when the app is in the foreground again. It tests the link, or reconnects at once. */
  foreground(): void {
    this.connector.wake.wake();
  }

  /**
   * Uses this cookie from the next connection on, or without one, the platform's cookie store.
   * An agent that stopped as `unauthorized` connects again.
   */
  setCookie(cookie?: string): void {
    this.connector.setCookie(cookie);
  }

  // Sending. None of the program's messages is sent twice, or kept for a later connection.

  /** Resolves to the response's payload. Rejects with `NotDelivered`, `OutcomeUnknown` or `RemoteError`. */
  async request<R = Payload>(
    target: Target,
    method: string,
    payload?: object,
    options: RequestOptions = {},
  ): Promise<R> {
    const timeoutMs = this.timeoutFor(method, options);
    const call = { ...this.call(target, method, payload, options), timeoutMs };
    return (await this.exchange.request(call)) as R;
  }

  /**
   * Writes an event and resolves to its id. Nothing confirms delivery. Without `onRefused`, it
   * sends nothing and rejects with `NotDelivered` if an earlier event to this target was refused.
   */
  async send(
    target: Target,
    method: string,
    payload?: object,
    options: SendOptions = {},
  ): Promise<string> {
    return this.exchange.send(this.call(target, method, payload, options));
  }

  /**
   * Yields the items of the target's stream handler. Leaving the loop stops that handler.
   * Throws `NotDelivered`, `RemoteError` or `StreamBroken`, so a loop that ends has had every item.
   */
  async *stream<Item = Payload>(
    target: Target,
    method: string,
    payload?: object,
    options: StreamOptions = {},
  ): AsyncGenerator<Item, void, undefined> {
    const { signal } = options;
    const timeoutMs = this.timeoutFor(method, options);
    const call = { ...this.call(target, method, payload, { signal }), timeoutMs };
    const reader = this.exchange.streams.readers.open(call);
    try {
      for (let items = await reader.next(); items; items = await reader.next()) {
        for (const item of items) {
          throwIfAborted(signal);
          yield item as Item;
        }
      }
    } finally {
      reader.leave();
    }
  }

  // Receiving. The method `*` matches every method that has no handler of its own.

  onRequest<P = Payload>(method: string, handler: RequestHandler<P>): void {
    this.exchange.handlers.add("request", method, handler);
  }

  onEvent<P = Payload>(method: string, handler: EventHandler<P>): void {
    this.exchange.handlers.add("event", method, handler);
  }

  onStream<P = Payload>(method: string, handler: StreamHandler<P>): void {
    this.exchange.handlers.add("stream", method, handler);
  }

  /** Gets each event or response that the bridge refuses. `send` then reports none of them. */
  onRefused(callback: (refusal: NotDelivered) => void): void {
    this.exchange.refusals.callback = callback;
  }

  // Watching the state and the directory.

  /** It is empty until `start` has read it from the storage. */
  get machineId(): string {
    return this.connector.machineId;
  }

  get state(): State {
    return this.connector.state;
  }

  /** Why the agent is not online. */
  get reason(): Stopped | Unreachable | undefined {
    return this.connector.reason;
  }

  /** The latest snapshot. It is up to date only while the agent is online. */
  get directory(): readonly Endpoint[] {
    return this.connector.directory;
  }

  get limits(): Limits | undefined {
    return this.connector.limits;
  }

  /** How many times the agent has come online. A change means that messages may be lost. */
  get connections(): number {
    return this.connector.connections;
  }

  /** How many frames were discarded, by reason. */
  get discarded(): Partial<Record<Discard, number>> {
    return { ...this.exchange.log.discarded };
  }

  /** Finds an endpoint by machine id, id prefix or display name. Throws `UnknownTarget`. */
  find(name: string): Endpoint {
    return findEndpoint(this.directory, name);
  }

  /** Calls `listener` after each change of the state or the directory, until the result is called. */
  subscribe(listener: () => void): () => void {
    return this.connector.changed.listen(() => this.exchange.log.guard("a subscriber", listener));
  }

  /** Yields now, and after changes of the state or the directory. Throws `reason` on stopping. */
  async *changes({ signal }: Abortable = {}): AsyncGenerator<State, never, undefined> {
    for (let seen: number | undefined; ; ) {
      await this.waitFor(() => this.connector.revision !== seen && this.state !== "stopped", {
        signal,
      });
      seen = this.connector.revision;
      yield this.state;
    }
  }

  /** Calls `condition` now and after each change, until it is true. Rejects with `reason` on stopping. */
  async waitFor<T>(
    condition: () => T | false | null | undefined,
    { signal }: Abortable = {},
  ): Promise<T> {
    for (;;) {
      const result = condition();
      if (result) return result;
      if (this.state === "stopped") throw this.reason;
      await this.connector.changed.next(signal);
    }
  }

  async waitOnline(options?: Abortable): Promise<void> {
    await this.waitFor(() => this.state === "online", options);
  }

  /** Waits until the agent stops, and rejects with the reason. */
  serveForever(options?: Abortable): Promise<never> {
    return this.waitFor<never>(() => false, options);
  }

  private call(target: Target, method: string, payload: unknown, options: SendOptions): Call {
    const { messageId = newUuid(), signal } = options;
    return { target: this.resolve(target), method, payload, messageId, signal };
  }

  private resolve(target: Target): string {
    if (typeof target !== "string") return target.machineId;
    return isUuid(target) ? target.toLowerCase() : this.find(target).machineId;
  }

  private timeoutFor(method: string, { timeoutMs }: StreamOptions): number {
    const ms = timeoutMs ?? this.timeoutsMs.get(method) ?? this.options.timeoutMs ?? 30_000;
    if (!(ms > 0)) throw new RangeError("a timeout must be above zero");
    return ms;
  }

  private async shutDown(timeoutMs: number): Promise<boolean> {
    await this.exchange.stopHandlers(timeoutMs);
    // One turn of the event loop lets the handlers that end at once send their last messages.
    await nextTurn();
    return this.connector.close(timeoutMs);
  }
}
