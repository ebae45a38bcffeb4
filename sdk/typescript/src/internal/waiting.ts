/** Waiting and aborting, with only the part of `AbortSignal` that React Native has. */

/** `setTimeout` fires at once for any longer delay. */
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export type Cancel = () => void;

export function after(ms: number, callback: () => void): Cancel {
  const timer = setTimeout(callback, Math.min(Math.ceil(ms), LONGEST_TIMER_MS));
  return () => clearTimeout(timer);
}

export function nextTurn(): Promise<void> {
  return new Promise((resolve) => after(0, resolve));
}

export function abortReason(signal: AbortSignal): unknown {
  return signal.reason ?? Object.assign(new Error("the call was aborted"), { name: "AbortError" });
}

export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw abortReason(signal);
}

export function onAbort(
  signal: AbortSignal | undefined,
  callback: (reason: unknown) => void,
): Cancel {
  const listener = () => signal && callback(abortReason(signal));
  signal?.addEventListener("abort", listener);
  return () => signal?.removeEventListener("abort", listener);
}

/** Something that happens again and again, which can be listened to or waited for. */
export class Notifier {
  private readonly listeners = new Set<() => void>();

  listen(listener: () => void): Cancel {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  }

  notify(): void {
    for (const listener of [...this.listeners]) listener();
  }

  /** Resolves at the next notification, or after `timeoutMs`. Rejects if `signal` aborts. */
  next(signal?: AbortSignal, timeoutMs?: number): Promise<void> {
    return new Promise((resolve, reject) => {
      throwIfAborted(signal);
      const finish = (settle: () => void) => {
        for (const cancel of cancels) cancel();
        settle();
      };
      const cancels = [
        this.listen(() => finish(resolve)),
        onAbort(signal, (reason) => finish(() => reject(reason))),
      ];
      if (timeoutMs !== undefined) cancels.push(after(timeoutMs, () => finish(resolve)));
    });
  }
}
