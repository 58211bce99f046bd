export function duration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
}

// The unit is chosen after rounding, so that 999,970 bytes is 1.0 MB and not 1000.0 kB.
function inUnits(bytes, factor, units) {
  let power = 0;
  while (power < units.length - 1 && bytes / factor ** power >= 999.95) power += 1;
  return `${(bytes / factor ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export const size = (bytes) => inUnits(bytes, 1000, ["B", "kB", "MB", "GB", "TB"]);

// For memory and disks, whose limits are usually given in these units.
export const binarySize = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

const MOST_DIGITS = 15;

function withDigits(value, digits) {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e7)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  const least = magnitude < 1000 ? digits : Math.max(digits, 7);
  return value.toLocaleString("en", { maximumSignificantDigits: least });
}

// Four digits, or as many as show that 0.999969 is not 1. NaN and the infinities arrive as text.
export function number(value) {
  if (typeof value !== "number") return value ?? "–";
  const looksWhole = (digits) => Number.isInteger(Number(value.toPrecision(digits)));
  let digits = 4;
  while (Math.abs(value) < 1000 && !Number.isInteger(value) && digits < 9 && looksWhole(digits)) {
    digits += 1;
  }
  return withDigits(value, digits);
}

// Labels for an axis, with enough digits that each says where its tick really is.
export function ticks(values) {
  const tolerance = Math.abs(values[1] - values[0] || values[0]) / 100;
  const isExact = (digits) =>
    values.every((value) => Math.abs(value - Number(value.toPrecision(digits))) <= tolerance);
  let digits = 3;
  while (digits < MOST_DIGITS && !isExact(digits)) digits += 1;
  return values.map((value) => withDigits(value, digits));
}

export function count(amount, noun) {
  return `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
}

export function money(amount, currency) {
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `${amount > 0 && amount < 0.005 ? "under 0.01" : amount.toLocaleString("en", digits)} ${currency}`;
}
