// Figures as people read them, and elements that hold text. No name is ever parsed as HTML.

const numberFormat = new Intl.NumberFormat("en-US", {maximumFractionDigits: 1});
const grouped = (number) => numberFormat.format(number);
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  let unit = 0;
  for (; bytes >= 1023.995 && unit < units.length - 1; ++unit) bytes /= 1024;
  return `${bytes.toFixed(unit === 0 ? 0 : 2)} ${units[unit]}`;
}

const shortSize = (bytes) => formatSize(bytes).replace(/(\.\d*?)0+ /, "$1 ").replace(". ", " ");

function formatShare(share) {
  if (share > 0 && share < 0.01) return "<1%";
  return `${Math.min(Math.round(share * 100), share < 1 ? 99 : 100)}%`;
}

function formatDuration(microseconds) {
  const seconds = Math.floor(microseconds / 1e6);
  const rounded = (value) => Number(value.toPrecision(3));
  if (microseconds < 1e3) return `${rounded(microseconds)} \u00b5s`;
  if (seconds === 0) return `${rounded(microseconds / 1e3)} ms`;
  if (seconds < 120) return `${rounded(microseconds / 1e6)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

/** The time of day of microseconds since a midnight, with `places` digits of the second. */
function formatClock(microseconds, places) {
  const clock = new Date(Math.floor(microseconds / 1e6) * 1000).toISOString().slice(11, 19);
  const fraction = String(Math.floor(microseconds % 1e6)).padStart(6, "0");
  return places > 0 ? `${clock}.${fraction.slice(0, places)}` : clock;
}

const byId = (id) => document.getElementById(id);

/** Children that are strings become text. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
