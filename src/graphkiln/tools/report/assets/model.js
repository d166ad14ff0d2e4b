// The data that contents.py gathered, and the one choice and one search that all the views follow.

const data = JSON.parse($("#data").textContent);
const { kernels, sources, pools, profile } = data;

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
  Object.assign(kernel, { step, sources: [], uses: [], reads: [], writes: [], before: new Set(), after: new Set() });
  kernel.family = family ?? (kernel.loops.length ? "elementwise" : "other");
}
/** By the name of a buffer, the names of the source's tensors that kernels write into it. */
const tensorsHeld = new Map();
for (const source of sources) {
  source.kernels = source.steps.map((step) => kernels[step]).filter(Boolean);
  source.works = ["computed", "merged"].includes(source.fate);
  for (const kernel of source.kernels) (source.works ? kernel.sources : kernel.uses).push(source);
  if (!source.works) continue;
  for (const [name, buffer] of source.tensors) entry(tensorsHeld, buffer, () => new Set()).add(name);
}
/** What a buffer holds, by the source's names if it has any. */
const tensorIn = (buffer) => [...(tensorsHeld.get(buffer) ?? [buffer])].slice(0, 4).join(", ");

for (const pool of pools) {
  const [step, amount] = (pool.live ?? []).reduce((best, one) => (one[1] > best[1] ? one : best), [0, 0]);
  const alive = pool.buffers.filter((buffer) => buffer.spans.some(([start, end]) => start <= step && step < end));
  pool.peak = amount > 0 ? { step, amount, alive: alive.sort((a, b) => b.size - a.size) } : null;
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

/** `source` is the node of the source model by which the kernel was chosen. One that is dead has no kernel. */
const state = { chosen: null, source: null, matches: null };
/** Each may have `onChoice(origin)`, `onSearch()` and `onTheme()`. */
const views = [];

function tell(event, detail) {
  for (const view of views) view[event]?.(detail);
}

/** `origin` is a view in which the kernel was clicked, and which should therefore not move. */
function choose(kernel, origin = null, source = null) {
  Object.assign(state, { chosen: kernel ?? null, source });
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
  const nodes = kernel.sources.slice(0, 5).map(({ operator, name }) => `${operator} ${shorten(name, 100)}`);
  const more = kernel.sources.length - nodes.length;
  const time = kernel.ms === undefined ? null : `${duration(kernel.ms)}, ${percent(kernel.share)} of all kernels`;
  const bound = kernel.bound && `bound by ${kernel.bound}`;
  return [nameOf(kernel), time, bound, ...nodes, more > 0 && `and ${count(more, "more node")}`];
}
