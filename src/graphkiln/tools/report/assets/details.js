// All that is known about the chosen kernel or, while there is none, where to start.

const HELP = [
  ["Choose a kernel", "click, or arrow keys"],
  ["Pan", "drag, or Shift + arrows"],
  ["Zoom", "Ctrl + wheel, or + − 0"],
  ["Find", "/, then Enter"],
  ["Clear", "Esc"],
];

class DetailsView {
  constructor() {
    this.panel = $("#details");
    this.owners = new Map();
    for (const kernel of kernels) for (const node of kernel.nodes) entry(this.owners, node, () => []).push(kernel);
    this.operators = new Map(sources.map((source) => [source.name, source.operator]));
    this.onChoice();
  }

  onChoice() {
    const { chosen, source } = state;
    // The button that had the focus is about to go.
    if (this.panel.contains(document.activeElement)) this.panel.focus({ preventScroll: true });
    const parts = chosen ? this.about(chosen) : source && [title(null, "No kernel"), aboutSource(source)];
    fill(this.panel, parts ?? this.overview()).classList.toggle("open", Boolean(parts));
    this.panel.scrollTop = 0;
    const fate = source && `${source.name}: ${FATES[source.fate][0]}. `;
    fill($("#announcement"), fate, chosen && `Kernel ${nameOf(chosen)}`);
  }

  overview() {
    const dearest = kernels.filter(costOf).sort((a, b) => costOf(b) - costOf(a)).slice(0, 12);
    const row = (kernel) => {
      const share = costOf(kernel) / costOf(dearest[0]);
      const pick = button("button.ranked.pick", [], () => choose(kernel));
      return ranked(pick, kernel.family, nameOf(kernel), showCost(costOf(kernel)), share);
    };
    return [
      element("h2", "No kernel is chosen"),
      element("p.soft", "Choose one in any view to mark it, and its buffers, in all the others."),
      listing(profile ? "Slowest kernels" : "Most arithmetic", dearest, row),
      listing("Keys", HELP, ([job, keys]) => element("div.pair", element("span", job), element("span.soft", keys))),
    ];
  }

  about(kernel) {
    const line = (source) => sourceLine(source, kernel);
    const tensor = ([name, type]) => pair([tensorIn(name), type]);
    const peaks = pools.filter((pool) => pool.peak?.step === kernel.step);
    const figure = ([name, value]) => element("div", element("dt", name), element("dd", value));
    const buffers = [...new Set([...kernel.writes, ...kernel.reads])];
    return [
      title(element("span.badge", kernel.step), kernel.kind),
      state.source && aboutSource(state.source),
      element("p.soft", kernel.strategy),
      element("dl.figures", figuresOf(kernel).map(figure)),
      element("p.verdict", verdictOn(kernel)),
      listing("Source nodes", kernel.sources, line),
      listing("Not fused with", kernel.refusals, (refusal) => this.refusal(kernel, ...refusal)),
      listing("Reads", kernel.inputs, tensor),
      listing("Weights", kernel.weights, pair),
      listing("Writes", kernel.outputs, tensor),
      listing("Buffers", buffers, (buffer) => aboutBuffer(buffer, kernel)),
      peaks.map((pool) => listing(`Alive at the peak${inPool(pool)}`, pool.peak.alive, aliveLine)),
      listing("Comes after", [...kernel.before], (other) => chip(other), "span"),
      listing("Comes before", [...kernel.after], (other) => chip(other), "span"),
      listing("Also uses", kernel.uses, line),
      kernel.loops.length > 0 && [element("h3", "Loops"), element("pre", kernel.loops.join("\n"))],
    ];
  }

  refusal(kernel, node, reason) {
    const owners = (this.owners.get(node) ?? []).filter((other) => other !== kernel);
    const owner = owners.find((other) => kernel.before.has(other) || kernel.after.has(other)) ?? owners[0];
    const name = owner ? button("button.link.mono", node, () => choose(owner)) : element("span.mono", node);
    return [element("div.pair", name, element("span.soft", this.operators.get(node))), element("div.soft", reason)];
  }
}

function title(badge, words) {
  const close = button("button.close", "×", () => choose(null), "Clear the choice");
  return element("div.title", badge, element("h2", words), close);
}

/** In words, what bounds the kernel. */
function verdictOn({ bound, flops, bytes: moved, ofPeak, ofBandwidth }) {
  if (typeof flops !== "number" || typeof moved !== "number") return "What bounds it depends on sizes from data.";
  if (!flops && !moved) return "It does no arithmetic and moves no data.";
  const work = flops ? `${digits(flops / (moved || 1))} FLOP for each byte` : "no arithmetic";
  const unknown = "Whether arithmetic or memory bounds it depends on this machine's limits, which were not measured.";
  if (!bound) return `It does ${work}. ${unknown}`;
  return [
    element("b", `Bound by ${bound}:`),
    ` it does ${work}.`,
    ofBandwidth > 1 && " It outruns main memory, so its data was in a cache.",
    Math.max(ofPeak ?? 1, ofBandwidth ?? 1) < 0.1 && " It is far from both limits, so overheads take most of its time.",
  ];
}

function figuresOf(kernel) {
  const measured = kernel.ms !== undefined;
  const time = measured ? `${duration(kernel.ms)} · ${percent(kernel.share)}` : "did not run";
  const repeated = kernel.launches > 1;
  const speed = kernel.ofPeak === null ? "Rate" : `${percent(kernel.ofPeak)} of peak`;
  const traffic = kernel.ofBandwidth === null ? "Traffic" : `${percent(kernel.ofBandwidth)} of bandwidth`;
  const figures = [
    profile && [repeated ? `Time of ${whole(kernel.launches)} launches` : "Time", time],
    measured && ["A thread waits", duration(kernel.waitingMs)],
    [repeated ? "Arithmetic of each" : "Arithmetic", flops(kernel.flops)],
    [repeated ? "Each moves" : "Moves", bytes(kernel.bytes)],
    measured && [speed, `${rate(kernel.gflops)} GFLOP/s`],
    measured && [traffic, `${rate(kernel.gigabytes)} GB/s`],
    data.streams > 1 && ["Stream", kernel.stream],
  ];
  return figures.filter(Boolean);
}

function aboutBuffer(buffer, kernel) {
  const written = kernel.writes.includes(buffer);
  const place = (buffer.offset === undefined ? "" : ` at ${whole(buffer.offset)}`) + inPool(buffer.pool);
  const life = buffer.spans.length ? `, kernels ${buffer.spans[0][0]} to ${buffer.spans.at(-1)[1] - 1}` : "";
  return [
    element("div.mono", swatch(written ? "chosen" : "read"), titleOf(buffer)),
    element("div.soft", `${bytes(buffer.size)}${place}${life}`, buffer.note && `; ${buffer.note}`),
  ];
}
