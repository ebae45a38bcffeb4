/** One connection to the bridge, from its upgrade to its close. */

import { type Problem, Stopped, Unreachable } from "../errors.js";
import type { Socket } from "../network.js";
import type { Endpoint, Limits } from "../types.js";
import type { Access } from "./access.js";
import { decodeFrame, type Welcome } from "./codec.js";
import type { Exchange } from "./exchange.js";
import { Link } from "./link.js";
import { afterClose, afterRefusal, type Reason } from "./reconnect.js";
import { PROTOCOL_VERSION } from "./rules.js";
import { after, type Cancel } from "./waiting.js";
import { TICK_MS, type WakeWatch } from "./wake.js";

const OPEN_MS = 10_000;
/** This is longer than the bridge may take to register an endpoint. */
const WELCOME_MS = 15_000;

export interface ConnectionOptions {
  access: Access;
  machineId: string;
  profile: object;
  hasBeenOnline: boolean;
  exchange: Exchange;
  wake: WakeWatch;
  onSnapshot(endpoints: Endpoint[], limits: Limits): void;
  /** Is called once, and never from the constructor. */
  onEnd(reason: Reason): void;
}

export class Connection {
  private phase: "connecting" | "online" | "closing" | "ended" = "connecting";
  private readonly socket: Socket;
  private welcome: Welcome | undefined;
  private link: Link | undefined;
  /** It explains a close that follows directly. */
  private lastError: Problem | undefined;
  private readonly subscriptions: Cancel[];
  private cancelDeadline: Cancel | undefined;

  constructor(private readonly options: ConnectionOptions) {
    const { access, wake, hasBeenOnline } = options;
    this.socket = access.network.connect(access.socketUrl, access.headers, {
      opened: () => this.sayHello(),
      refused: (response) => this.end(afterRefusal(response, hasBeenOnline)),
      failed: (why) => this.end(new Unreachable(`cannot reach the bridge: ${why}`)),
      message: (text) => this.receive(text),
      pong: (id) => this.takePong(id),
      activity: () => this.link?.onActivity(),
      closed: (code) => this.end(afterClose(code, this.lastError)),
    });
    this.subscriptions = [
      wake.ticked.listen(() => this.tick()),
      wake.woke.listen(() => this.wake()),
    ];
    this.setDeadline(OPEN_MS, "cannot reach the bridge: it did not answer in time");
  }

  /** Starts a normal close. The bridge's refusals are still reported until the connection ends. */
  close(timeoutMs: number): void {
    if (this.phase === "online") {
      this.phase = "closing";
      this.setDeadline(timeoutMs, "the bridge did not confirm the close");
      this.socket.close();
    } else {
      this.end(new Unreachable("the attempt to connect was given up"));
    }
  }

  private sayHello(): void {
    if (this.phase !== "connecting") return;
    const { machineId, profile } = this.options;
    const hello = {
      type: "hello",
      protocol_versions: [PROTOCOL_VERSION],
      machine_id: machineId,
      profile,
    };
    this.socket.send(JSON.stringify(hello));
    this.setDeadline(WELCOME_MS, "the bridge sent no welcome in time");
  }

  private receive(text: string): void {
    if (this.phase === "ended") return;
    const { exchange, machineId } = this.options;
    const frame = decodeFrame(text, machineId);
    this.link?.onActivity();
    this.lastError = undefined;
    if (frame?.type === "error") {
      exchange.sender.slowDownAfter(frame.problem);
      if (frame.replyTo === undefined) this.lastError = frame.problem;
      else if (!this.takePong(frame.replyTo)) exchange.onRefusal(frame.replyTo, frame.problem);
    } else if (this.phase === "closing") {
      // Only refusals still matter.
    } else if (frame?.type === "response" && this.link) {
      if (!this.takePong(frame.replyTo)) exchange.onResponse(frame);
    } else if ((frame?.type === "event" || frame?.type === "request") && this.link) {
      exchange.onMessage(frame);
    } else if (frame?.type === "snapshot" && this.welcome) {
      if (!this.link) this.goOnline(this.welcome);
      this.options.onSnapshot(frame.endpoints, this.welcome.limits);
    } else if (frame?.type === "welcome" && !this.welcome) {
      this.welcome = frame;
      if (frame.protocolVersion !== PROTOCOL_VERSION) {
        const why = "the bridge chose a protocol version that this client did not offer";
        this.end(new Stopped("unsupported_protocol", why));
      }
    } else {
      exchange.log.discard("unreadable_frame", `${text.length} characters`);
    }
  }

  private goOnline({ heartbeat, limits }: Welcome): void {
    this.phase = "online";
    this.cancelDeadline?.();
    this.link = new Link(this.socket, this.options.machineId, heartbeat);
    this.options.exchange.sender.goOnline(this.link, limits);
  }

  private takePong(id: string): boolean {
    const isPong = this.link?.onPong(id) ?? false;
    if (isPong) this.options.exchange.sender.outbox.flush();
    return isPong;
  }

  private tick(): void {
    if (this.phase === "online" && !this.link?.tick(TICK_MS)) {
      this.end(new Unreachable("the bridge has stopped answering"));
    }
  }

  private wake(): void {
    if (this.phase === "online") this.link?.onWake();
    if (this.phase === "connecting") this.end(new Unreachable("the device slept while connecting"));
  }

  private setDeadline(ms: number, why: string): void {
    this.cancelDeadline?.();
    this.cancelDeadline = after(ms, () => this.end(new Unreachable(why)));
  }

  private end(reason: Reason): void {
    if (this.phase === "ended") return;
    this.phase = "ended";
    this.cancelDeadline?.();
    for (const cancel of this.subscriptions) cancel();
    this.socket.abort();
    this.options.onEnd(reason);
  }
}
