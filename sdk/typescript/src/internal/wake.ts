/** Ticks while an agent runs, and notices from the wall clock that the device has slept. */

import { after, type Cancel, Notifier } from "./waiting.js";

export const TICK_MS = 250;
/** Setting the clock looks the same as sleep, so waking tests a connection and never drops it. */
const SLEEP_MS = 5000;

export class WakeWatch {
  readonly ticked = new Notifier();
  readonly woke = new Notifier();
  /** This is a time of `performance.now()`. */
  wokeAt = -Infinity;
  private cancelTimer: Cancel | undefined;

  start(): void {
    const lastTick = Date.now();
    this.cancelTimer = after(TICK_MS, () => {
      this.start();
      if (Date.now() - lastTick > SLEEP_MS) this.wake();
      else this.ticked.notify();
    });
  }

  stop(): void {
    this.cancelTimer?.();
  }

  wake(): void {
    this.wokeAt = performance.now();
    this.woke.notify();
  }
}
