// Figures as people read them. One that is unknown is a dash.

export const UNKNOWN = "–";

const UNITS = ["B", "KiB", "MiB", "GiB"];

function withDigits(value, digits) {
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

export function count(value) {
  return Number.isFinite(value) ? Math.round(value).toLocaleString("en") : UNKNOWN;
}

export function rate(value) {
  return Number.isFinite(value) ? withDigits(value, 3) : UNKNOWN;
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return UNKNOWN;
  return seconds < 1 ? `${withDigits(1000 * seconds, 2)} ms` : `${withDigits(seconds, 3)} s`;
}

export function size(bytes) {
  if (!Number.isFinite(bytes)) return UNKNOWN;
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${withDigits(bytes / 1024 ** power, 3)} ${UNITS[power]}`;
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}
