/** The library's log, which never holds a payload or a cookie. */

export type Discard =
  | "handler_overrun"
  | "refused_by_bridge"
  | "unmatched_response"
  | "unreadable_frame"
  | "unsent_response";

export class Log {
  readonly discarded: Partial<Record<Discard, number>> = {};

  constructor(
    private readonly write = (message: string): unknown =>
      console.warn(`bridge client: ${message}`),
  ) {}

  /** If the program's `log` throws or rejects, there is nowhere left to report that. */
  warn(message: string): void {
    attempt(() => this.write(message)).catch(() => {});
  }

  /** Counts each frame, but logs only the 1st, 2nd, 4th and so on, to keep the log small. */
  discard(reason: Discard, what: string): void {
    const count = (this.discarded[reason] ?? 0) + 1;
    this.discarded[reason] = count;
    if (Number.isInteger(Math.log2(count))) this.warn(`${reason}: ${what} (${count} so far)`);
  }

  /** Logs the error's type and stack, but not its text, which may quote a payload. */
  failure(what: string, error: unknown): void {
    const { name, message, stack } =
      error instanceof Error ? error : { name: typeof error, message: "", stack: "" };
    // A stack begins with the error's first text. If that has been changed, its end is unknown.
    const head = message ? `: ${message}\n` : `${name}\n`;
    const start = stack?.indexOf(head) ?? -1;
    const calls = (start >= 0 && stack?.slice(start + head.length).match(/^ +at .*$/gm)) || [];
    this.warn([`${what} threw ${name}`, ...calls].join("\n"));
  }

  /** Runs a program's callback, so that neither an error nor a rejection can reach the library. */
  guard(what: string, callback: () => unknown): void {
    attempt(callback).catch((error) => this.failure(what, error));
  }
}

/** Calls at once, and turns an error into a rejection. */
async function attempt(callback: () => unknown): Promise<unknown> {
  return callback();
}
