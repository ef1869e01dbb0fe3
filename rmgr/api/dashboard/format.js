// Values in human units.

export const UNKNOWN = "–";

export const INDEX_TITLES = new Map(Object.entries({
  ut: "CPU use", ut_other: "CPU use outside jobs", it: "Idle time", ls: "Users logged in",
  r15s: "Run queue, 15 s", r1m: "Run queue, 1 min", r15m: "Run queue, 15 min",
  mem: "Memory available", swp: "Swap available", tmp: "Temporary space", pg: "Paging rate", io: "Disk I/O rate",
  psi_cpu: "CPU pressure", psi_mem: "Memory pressure", psi_io: "I/O pressure",
  gpu_ut: "GPU use", gpu_other: "GPU use outside jobs", gpu_mem: "GPU memory free",
}));

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function short(number) {
  if (Math.abs(number) >= 1e6) return number.toExponential(1).replace("+", "");
  return String(Math.abs(number) >= 100 ? Math.round(number) : Number(number.toFixed(Math.abs(number) >= 10 ? 1 : 2)));
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10), 5);
  return short(Number((bytes / 1024 ** power).toFixed(1))) + "BKMGTP"[power];
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  for (const [large, unit, small, next] of [[86400, "d", 3600, "h"], [3600, "h", 60, "m"], [60, "m", 1, "s"]]) {
    const rest = Math.floor((whole % large) / small);
    if (whole >= large) return `${Math.floor(whole / large)}${unit}${rest ? rest + next : ""}`;
  }
  return `${whole}s`;
}

export function hours(seconds) {
  const value = seconds / 3600;
  return value > 0 && value < 0.05 ? "<0.1" : value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

export function amount(value, unit) {
  if (value === null || value === undefined) return UNKNOWN;
  if (unit === "count") return count(value);
  if (unit === "share") return `${Math.round(value * 100)}%`;
  return unit === "bytes" ? size(value) : unit === "seconds" ? duration(value) : short(value);
}

export function clock(time, seconds = false) {
  const style = { hour: "2-digit", minute: "2-digit", second: seconds ? "2-digit" : undefined, hourCycle: "h23" };
  return new Date(time).toLocaleTimeString(undefined, style);
}

export function day(time, byName = false) {
  return new Date(time).toLocaleDateString(undefined, byName ? { weekday: "short", day: "numeric" } : { month: "short", day: "numeric" });
}

export function moment(time) {
  if (!time) return UNKNOWN;
  const date = new Date(time);
  if (date.toDateString() === new Date().toDateString()) return clock(date, true);
  return `${day(date)} ${clock(date)}`;
}

/** The master words times in UTC. */
export const withLocalTimes = (text) => text.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ/g, (time) => (Date.parse(time) ? moment(time) : time));
export const words = (reasons) => withLocalTimes(reasons.map(({ text }) => text).join("; "));
