// The figures of the whole model.

function showSummary() {
  const gears = data.gears.length > 0 && `gear ${data.gears.map((gear) => gear.join(" = ")).join(", ")}`;
  const parts = [data.target, gears, profile && count(profile.threads, "thread"), count(data.streams, "stream")];
  fill($("#subtitle"), parts.filter(Boolean).join(" · "));
  fill($("#notices"), notices().map((words) => element("p.notice", words)));
  const tile = ([name, figure, note]) => {
    const made = element("div", element("dt", name), element("dd.figure", figure), element("dd.soft", note));
    return Object.assign(made, { title: note });
  };
  fill($("#tiles"), tiles().map(tile));
  $("#views").style.setProperty("--above", `${$("#views").offsetTop + 12}px`);
  showKinds();
  const build = [
    ["targets", data.targets.join(", ")],
    data.withoutReuseBytes !== null && ["arena without reuse", bytes(data.withoutReuseBytes)],
    ["written by", `graphkiln ${data.version}`],
  ];
  fill(
    $("#ports .body"),
    listing("Inputs", data.inputs, pair),
    listing("Outputs", data.outputs, pair),
    listing("Variables", data.variables, pair),
    listing("Sizes shown", data.sizes, pair),
    listing("Build", build.filter(Boolean), pair),
  );
}

function notices() {
  const unmeasured = profile && (profile.bandwidth === null || profile.peaks.some(([, peak]) => peak === null));
  const stalled = () => most(profile.launches, ([, , end]) => end / 1e6) > 1.5 * sum(kernels, costOf);
  const isBusy = profile && (stalled() || profile.latency.p50_ms > 2 * profile.latency.min_ms);
  const again = "Write the report again when it is quiet.";
  const sizes = data.sizes.slice(0, 8).map(([name, size]) => `${shorten(name, 40)} = ${whole(size)}`);
  return [
    data.madeUp && sizes.length > 0 &&
      `The figures are for ${sizes.join(", ")}. Choose others with --dim, --shape or --input.`,
    unmeasured
      ? "The machine was too busy for its limits to be measured, so shares of those are left out, and the times may " +
        `be too long. ${again}`
      : isBusy && `The timings were unsteady, so the machine was probably busy. ${again}`,
  ].filter(Boolean);
}

function tiles() {
  const total = (field) => sum(kernels, (kernel) => (typeof kernel[field] === "number" ? kernel[field] : 0));
  const partly = (field) => (kernels.some((kernel) => typeof kernel[field] === "string") ? "≥ " : "");
  const own = pools.filter((pool) => !pool.lent);
  const [arena, bound] = [sum(own, (pool) => pool.arena), sum(own, (pool) => pool.bound)];
  const unknown = own.some((pool) => pool.arena === null);
  const excess = arena > bound && bound ? `${percent(arena / bound - 1)} over its lower bound` : "at its lower bound";
  const nodes = sources.filter((source) => !["input", "weight"].includes(source.operator)).length;
  const once = data.graph.blocks.length ? ", each kernel once" : "";
  return [
    profile
      ? ["Median latency", duration(profile.latency.p50_ms), `on ${data.madeUp ? "made-up" : "the given"} inputs`]
      : ["Median latency", "–", "not profiled"],
    ["Kernels", whole(kernels.length), `from ${count(nodes, "node")}`],
    ["Arithmetic", partly("flops") + flops(total("flops")), `moves ${partly("bytes")}${bytes(total("bytes"))}${once}`],
    ["Arena", (unknown ? "≥ " : "") + bytes(arena), unknown ? "the rest depends on data" : excess],
    ["Weights", bytes(data.weightBytes), `and ${bytes(data.codeBytes)} of code`],
  ];
}

function showKinds() {
  const kinds = new Map();
  for (const kernel of kernels) entry(kinds, kernel.kind, () => []).push(kernel);
  const totals = [...kinds.values()].map((own) => [own, sum(own, costOf)]).sort((a, b) => b[1] - a[1]);
  const all = sum(kernels, costOf) || 1;
  const row = ([own, cost]) => {
    const figure = `${showCost(cost)} · ${percent(cost / all)}`;
    return ranked(element("div.ranked"), own[0].family, `${own[0].kind} × ${whole(own.length)}`, figure, cost / all);
  };
  fill($("#kinds h2"), profile ? "Time by kind" : "Arithmetic by kind");
  fill($("#kinds .body"), totals.slice(0, 200).map(row));
}
