/** A map that remembers at least its last `size` entries, and at most twice as many. */
export class Recent<V> {
  /** False means that it still holds every entry. */
  hasForgotten = false;
  private newer = new Map<string, V>();
  private older = new Map<string, V>();

  constructor(private readonly size: number) {}

  get(key: string): V | undefined {
    return (this.newer.has(key) ? this.newer : this.older).get(key);
  }

  set(key: string, value: V): void {
    if (this.newer.size >= this.size) {
      this.hasForgotten = this.older.size > 0;
      [this.older, this.newer] = [this.newer, new Map()];
    }
    this.newer.set(key, value);
  }
}
