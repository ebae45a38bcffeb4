// Small helpers that the other modules share.

export const $ = (selector) => document.querySelector(selector);

export const number = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 100 ? 1 : 0 });

export function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${number(bytes / 1024)} KiB` : `${number(bytes / 2 ** 20)} MiB`;
}

export const age = (seconds) =>
  seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;

export const ago = (seconds) =>
  seconds < 120 ? `${Math.floor(seconds)} s ago` : `${Math.floor(seconds / 60)} min ago`;

// Writing the same text again would end a selection in it, and make a screen reader repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
