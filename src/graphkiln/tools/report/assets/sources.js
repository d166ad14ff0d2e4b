// The source model's nodes and tensors, and what became of each, in words.

const FATES = {
  given: ["given", "It is given to the model, and no kernel makes it."],
  computed: ["computed", "It is computed by"],
  merged: ["merged", "It was merged with other nodes, or with one that does the same. Its work is done by"],
  view: ["a view", "It is a view: it moves no data and needs no kernel, since its operand is read where it lies."],
  folded: ["folded", "It was folded: its result is known at compile time, or follows from the sizes of the inputs."],
  removed: ["removed", "It was removed: it changes nothing, or the optimised graph has no use for its values."],
  dead: ["dead", "It is dead: no output depends on it, so it was dropped."],
};

/** A line of a list, which chooses the node. */
function sourceLine(source, kernel) {
  // Many exporters name a tensor after its node.
  const tensors = source.tensors.map(first).filter((name) => !name.startsWith(source.name));
  const fate = !["computed", "given"].includes(source.fate) && FATES[source.fate][0];
  const name = button("button.name.mono", source.name, () => choose(kernel, null, source));
  return [
    element("div.pair", name, element("span.soft", [source.operator, fate].filter(Boolean).join(" · "))),
    tensors.length > 0 && element("div.mono.soft", `→\u00a0${tensors.join(", ")}`),
  ];
}

function aboutSource(source) {
  const place = ([name, buffer]) => {
    const inside = source.works && "has no buffer of its own";
    const where = buffer === null ? inside : tensorIn(buffer) === name ? "in memory" : `lies in ${tensorIn(buffer)}`;
    return element("div.pair", element("span.mono", `→\u00a0${name}`), element("span.soft", where));
  };
  const chips = source.kernels.map((kernel) => chip(kernel, source));
  return element(
    "section.found",
    element("div.pair", element("b.mono", source.name), element("span.soft", source.operator)),
    source.tensors.filter(([name, buffer]) => name !== source.name || (buffer && buffer !== name)).map(place),
    element("p", FATES[source.fate][1], !source.works && chips.length > 0 && " It serves"),
    element("div", chips),
  );
}

function chip(kernel, source) {
  return button("button.chip.clip", [swatch(kernel.family), nameOf(kernel)], () => choose(kernel, null, source));
}
