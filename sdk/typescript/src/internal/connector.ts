/** Keeps an agent connected, and holds its state and its directory. */

import { Stopped, Unreachable } from "../errors.js";
import type { Endpoint, Limits, State } from "../types.js";
import { Access, type AccessOptions, hide } from "./access.js";
import { Connection } from "./connection.js";
import type { Exchange } from "./exchange.js";
import { type IdentityOptions, readProfile } from "./identity.js";
import { type Backoff, backoffDelay, type Reason, readBackoff } from "./reconnect.js";
import { after, type Cancel, Notifier } from "./waiting.js";
import { WakeWatch } from "./wake.js";

/** The network takes a moment to return after sleep, so for this long the backoff does not grow. */
const WAKING_MS = 10_000;

export interface ConnectorOptions extends AccessOptions, IdentityOptions {
  backoff?: Partial<Backoff> | undefined;
  /** Makes `start` reject with `Unreachable` if the first attempt fails, except with status 429. */
  failFast?: boolean | undefined;
}

export class Connector {
  machineId = "";
  state: State = "connecting";
  reason: Reason | undefined;
  directory: readonly Endpoint[] = [];
  limits: Limits | undefined;
  connections = 0;
  /** It counts the notifications of `changed`. */
  revision = 0;
  readonly changed = new Notifier();
  readonly wake = new WakeWatch();

  private readonly access: Access;
  private readonly profile: object;
  private readonly backoff: Backoff;
  private connection: Connection | undefined;
  private cancelRetry: Cancel | undefined;
  private failures = 0;
  private onlineSince = 0;
  /** It is set from the moment that the program closes the agent. */
  private onClosed: ((isConfirmed: boolean) => void) | undefined;

  constructor(
    private readonly options: ConnectorOptions,
    private readonly exchange: Exchange,
  ) {
    hide(this, "options");
    this.access = new Access(options);
    this.profile = readProfile(options);
    this.backoff = readBackoff(options.backoff);
    this.wake.ticked.listen(() => exchange.streams.tick());
    this.wake.woke.listen(() => this.cancelRetry && this.retryAfter(0));
  }

  start(machineId: string): void {
    if (this.state === "stopped") return;
    this.machineId = machineId;
    this.wake.start();
    this.connect();
  }

  setCookie(cookie: string | undefined): void {
    this.access.setCookie(cookie);
    if (this.state === "stopped" && this.reason?.code === "unauthorized" && !this.onClosed) {
      this.failures = 0;
      this.wake.start();
      this.retryAfter(0);
      this.willRetry(this.reason);
    }
  }

  /** Resolves to true if the bridge confirms that it has routed or refused every message. */
  close(timeoutMs: number): Promise<boolean> {
    return new Promise((resolve) => {
      this.onClosed = resolve;
      this.stop(new Stopped("closed", "the agent was closed"));
      if (this.connection) this.connection.close(timeoutMs);
      else resolve(false);
    });
  }

  private connect(): void {
    const { access, machineId, profile, exchange, wake } = this;
    const began = performance.now();
    const login = access.headers;
    try {
      this.connection = new Connection({
        access,
        machineId,
        profile,
        exchange,
        wake,
        hasBeenOnline: this.connections > 0,
        onSnapshot: (endpoints, limits) => this.onSnapshot(endpoints, limits),
        onEnd: (reason) => this.onEnd(reason, began, login !== access.headers),
      });
    } catch (error) {
      exchange.log.failure("opening the socket", error);
      this.stop(new Stopped("internal_error", "the platform refused to open a socket to this URL"));
    }
  }

  private onSnapshot(endpoints: Endpoint[], limits: Limits): void {
    if (this.state !== "online") {
      this.state = "online";
      this.reason = undefined;
      this.limits = limits;
      this.connections += 1;
      this.onlineSince = performance.now();
    }
    this.exchange.streams.onSnapshot(this.directory, endpoints);
    this.directory = endpoints;
    this.announce();
  }

  private onEnd(reason: Reason, began: number, hasNewCookie: boolean): void {
    this.connection = undefined;
    if (this.onClosed) {
      this.onClosed(reason instanceof Stopped && reason.closeCode === 1000);
      return;
    }
    if (reason instanceof Unreachable) {
      this.backOff(reason, began);
    } else if (reason.code === "unauthorized" && hasNewCookie) {
      this.retryAfter(0);
      this.willRetry(reason);
    } else {
      this.stop(reason);
    }
  }

  private backOff(reason: Unreachable, began: number): void {
    const now = performance.now();
    const isWaking = now - this.wake.wokeAt < WAKING_MS;
    const hasSlept = isWaking && this.wake.wokeAt > began;
    if (
      this.options.failFast &&
      !(this.connections || hasSlept || reason.code === "rate_limited")
    ) {
      this.stop(reason);
      return;
    }
    const uptime = this.state === "online" ? now - this.onlineSince : 0;
    if (isWaking || uptime >= this.backoff.resetAfterMs) this.failures = 0;
    const delayMs =
      reason.retryAfterMs + (hasSlept ? 0 : backoffDelay(this.backoff, this.failures));
    this.failures += 1;
    this.retryAfter(delayMs);
    this.willRetry(reason);
    this.exchange.log.warn(`${reason.message}; trying again in ${(delayMs / 1000).toFixed(1)} s`);
  }

  private retryAfter(ms: number): void {
    this.cancelRetry?.();
    this.cancelRetry = after(ms, () => {
      this.cancelRetry = undefined;
      this.connect();
    });
  }

  private willRetry(reason: Reason): void {
    this.goOffline(this.connections ? "reconnecting" : "connecting", reason);
  }

  private stop(reason: Reason): void {
    this.wake.stop();
    this.cancelRetry?.();
    this.cancelRetry = undefined;
    if (this.state !== "stopped") this.goOffline("stopped", reason);
  }

  private goOffline(state: State, reason: Reason): void {
    this.state = state;
    this.reason = reason;
    this.exchange.goOffline(reason.message, state !== "stopped");
    this.announce();
  }

  private announce(): void {
    this.revision += 1;
    this.changed.notify();
  }
}
