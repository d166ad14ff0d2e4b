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
    this.onChoice();
  }

  onChoice() {
    const { chosen } = state;
    // The button that had the focus is about to go.
    if (this.panel.contains(document.activeElement)) this.panel.focus({ preventScroll: true });
    fill(this.panel, chosen ? this.about(chosen) : this.overview()).classList.toggle("open", Boolean(chosen));
    this.panel.scrollTop = 0;
    fill($("#announcement"), chosen && `Kernel ${nameOf(chosen)}`);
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
    const chip = (other) => button("button.chip.clip", [swatch(other.family), nameOf(other)], () => choose(other));
    const close = button("button.close", "×", () => choose(null), "Clear the choice");
    const figure = ([name, value]) => element("div", element("dt", name), element("dd", value));
    const buffers = [...new Set([...kernel.writes, ...kernel.reads])];
    return [
      element("div.title", element("span.badge", kernel.step), element("h2", kernel.kind), close),
      element("p.soft", kernel.strategy),
      element("dl.figures", figuresOf(kernel).map(figure)),
      kernel.ofBandwidth > 1 && element("p.soft", "It outruns main memory, so its data was in a cache."),
      listing("Source nodes", kernel.nodes, (node) => element("span.mono", node)),
      listing("Merged into them", kernel.absorbed, (node) => element("span.mono", node)),
      listing("Not fused with", kernel.refusals, (refusal) => this.refusal(kernel, ...refusal)),
      listing("Reads", kernel.inputs, pair),
      listing("Weights", kernel.weights, pair),
      listing("Writes", kernel.outputs, pair),
      listing("Buffers", buffers, (buffer) => aboutBuffer(buffer, kernel)),
      listing("Comes after", [...kernel.before], chip, "span"),
      listing("Comes before", [...kernel.after], chip, "span"),
      kernel.loops.length > 0 && [element("h3", "Loops"), element("pre", kernel.loops.join("\n"))],
    ];
  }

  refusal(kernel, node, reason) {
    const owners = (this.owners.get(node) ?? []).filter((other) => other !== kernel);
    const owner = owners.find((other) => kernel.before.has(other) || kernel.after.has(other)) ?? owners[0];
    const name = owner ? button("button.link.mono", node, () => choose(owner)) : element("span.mono", node);
    return [name, element("div.soft", reason)];
  }
}

function figuresOf(kernel) {
  const measured = kernel.ms !== undefined;
  const time = measured ? `${duration(kernel.ms)} · ${percent(kernel.share)}` : "did not run";
  const repeated = kernel.launches > 1;
  const figures = [
    profile && [repeated ? `Time of ${whole(kernel.launches)} launches` : "Time", time],
    measured && ["A thread waits", duration(kernel.waitingMs)],
    [repeated ? "Arithmetic of each" : "Arithmetic", flops(kernel.flops)],
    [repeated ? "Each moves" : "Moves", bytes(kernel.bytes)],
    measured && [`${percent(kernel.ofPeak)} of peak`, `${rate(kernel.gflops)} GFLOP/s`],
    measured && [`${percent(kernel.ofBandwidth)} of bandwidth`, `${rate(kernel.gigabytes)} GB/s`],
    data.streams > 1 && ["Stream", kernel.stream],
  ];
  return figures.filter(Boolean);
}

function aboutBuffer(buffer, kernel) {
  const written = kernel.writes.includes(buffer);
  const place = buffer.offset === undefined ? "" : ` at ${whole(buffer.offset)}`;
  const life = buffer.spans.length ? `, kernels ${buffer.spans[0][0]} to ${buffer.spans.at(-1)[1] - 1}` : "";
  const pool = pools.length > 1 ? ` in ${buffer.pool.name}` : "";
  return [
    element("div.mono", swatch(written ? "chosen" : "read"), buffer.name),
    element("div.soft", `${bytes(buffer.size)}${place}${pool}${life}`, buffer.note && `; ${buffer.note}`),
  ];
}
