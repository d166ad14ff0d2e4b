// The data that contents.py gathered, and the one choice and one search that all the views follow.

const data = JSON.parse($("#data").textContent);
const { kernels, pools, profile } = data;

const FAMILIES = [
  ["attention", /\battention\b/],
  ["convolution", /\b(conv|winograd|depthwise|pool)/],
  ["matmul", /\b(matmul|gemm)/],
  ["other", /\b(allreduce|measure)\b/],
  ["reduction", /\b(sum|prod\b|reduce_|arg|softmax|scan|sort)/],
  ["movement", /^((copy|concat|gather|scatter|pad|fill|pack|sizes)\w* ?)+$/],
];

for (const [step, kernel] of kernels.entries()) {
  const family = FAMILIES.find(([, pattern]) => pattern.test(kernel.kind))?.[0];
  Object.assign(kernel, { step, reads: [], writes: [], before: new Set(), after: new Set() });
  kernel.family = family ?? (kernel.loops.length ? "elementwise" : "other");
}
for (const pool of pools) {
  for (const buffer of pool.buffers) {
    buffer.pool = pool;
    for (const step of buffer.writers) kernels[step].writes.push(buffer);
    for (const step of buffer.readers) kernels[step].reads.push(buffer);
  }
}
for (const edge of data.graph.edges) {
  const [source, target] = [edge.source, edge.target].map((n) => kernels[data.graph.vertices[n].step]);
  if (source && target) {
    source.after.add(target);
    target.before.add(source);
  }
}

const state = { chosen: null, matches: null };
/** Each may have `onChoice(origin)`, `onSearch()` and `onTheme()`. */
const views = [];

function tell(event, detail) {
  for (const view of views) view[event]?.(detail);
}

/** `origin` is a view in which the kernel was clicked, and which should therefore not move. */
function choose(kernel, origin = null) {
  state.chosen = kernel ?? null;
  tell("onChoice", origin);
}

/** Go to the next or the previous of these kernels. */
function chooseBeside(list, direction) {
  const at = list.indexOf(state.chosen);
  if (list.length) choose(list[at < 0 ? 0 : clamp(at + direction, 0, list.length - 1)]);
}

const matches = (kernel) => !state.matches || state.matches.has(kernel);
const matching = () => kernels.filter(matches);
const nameOf = (kernel) => `${kernel.step} · ${kernel.kind}`;

/** What ranks kernels: their time if it was measured, or else their arithmetic. */
const costOf = (kernel) => (profile ? (kernel.ms ?? 0) : typeof kernel.flops === "number" ? kernel.flops : 0);
const showCost = profile ? duration : flops;

/** The lines of a tooltip. */
function describe(kernel) {
  const nodes = kernel.nodes.slice(0, 5).map((name) => shorten(name, 100));
  const more = kernel.nodes.length - nodes.length;
  const time = kernel.ms === undefined ? null : `${duration(kernel.ms)}, ${percent(kernel.share)} of all kernels`;
  return [nameOf(kernel), time, ...nodes, more > 0 && `and ${count(more, "more node")}`];
}
