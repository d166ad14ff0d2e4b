// Elements and figures. Names come from other people's models, so text only ever enters the page as text nodes.

const $ = (selector) => document.querySelector(selector);

/** `kind` is a tag with any classes, as in "span.soft". Children that are null or false are left out. */
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  return fill(made, children);
}

function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) parent.append(child);
  return parent;
}

function button(kind, children, action, label) {
  const made = element(kind, children);
  made.addEventListener("click", action);
  if (label) made.title = made.ariaLabel = label;
  return made;
}

function coloured(made, colour) {
  made.style.setProperty("--colour", `var(--${colour})`);
  return made;
}

const swatch = (colour, style = "box") => coloured(element(`span.swatch.${style}`), colour);
const key = (colour, words, style) => element("span", swatch(colour, style), words);

/** A line of a ranking, over a bar as long as its share. */
function ranked(row, colour, name, figure, share) {
  const bar = coloured(element("span.bar"), colour);
  bar.style.setProperty("--share", `${100 * share}%`);
  return fill(row, element("span.clip", name), element("span.soft", figure), bar);
}

const MOST_LISTED = 40;

/** A heading over a list, of which a long one shows its start until asked for the rest. */
function listing(title, items, show, tag = "li") {
  if (!items.length) return null;
  const rows = (some) => some.map((item) => element(tag, show(item)));
  const list = element(tag === "li" ? "ul" : "div", rows(items.slice(0, MOST_LISTED)));
  const showAll = button("button.link", `Show all ${whole(items.length)}`, () => fill(list, rows(items)));
  if (items.length > MOST_LISTED) list.append(element(tag, showAll));
  return [element("h3", title), list];
}

const pair = ([name, value]) => element("div.pair", element("span.mono", name), element("span.mono.soft", value));

const first = ([item]) => item;
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of, floor = 0) => items.reduce((best, item) => Math.max(best, of(item)), floor);
const least = (items, of, ceiling = Infinity) => -most(items, (item) => -of(item), -ceiling);

/** The entry of a Map, made first if there is none. */
function entry(map, name, make) {
  if (!map.has(name)) map.set(name, make());
  return map.get(name);
}

const whole = (n) => n.toLocaleString("en-US");
const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const digits = (x) => (x >= 100 ? whole(Math.round(x)) : String(Number(x.toPrecision(3))));
const rate = (x) => (x > 0 && x < 0.01 ? "<0.01" : x < 1 ? String(Number(x.toFixed(2))) : digits(x));
const percent = (x) => `${(100 * x).toFixed(x < 0.0995 ? 1 : 0)}%`;
const shorten = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

/** A figure that depends on sizes from data may be a formula, which stays as it is. */
function scaled(amount, base, units) {
  if (typeof amount === "string") return amount;
  let power = 0;
  while (power < units.length - 1 && amount >= base ** (power + 1)) power++;
  return `${digits(amount / base ** power)} ${units[power]}`;
}

const bytes = (n) => scaled(n, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (n) => scaled(n, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const duration = (ms) => scaled(ms * 1e6, 1000, ["ns", "µs", "ms", "s"]);
