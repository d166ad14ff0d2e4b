// Finding the source's nodes and tensors by any part of a name or an operator, and kernels by number or kind too.

/** Each match has a `kernel`, a `source` or both. Whole names come first, then the rest in the model's order. */
function findMatches(words) {
  const lower = (names) => names.map((name) => name.toLowerCase());
  const has = (names) => names.some((name) => name.includes(words));
  const namesOf = (source) => (source.names ??= lower([source.name, source.operator, ...source.tensors.map(first)]));
  const textOf = (kernel) => {
    const buffers = [...kernel.inputs, ...kernel.weights, ...kernel.outputs].map(first);
    return lower([kernel.kind, kernel.group, ...buffers, ...buffers.map(tensorIn)]);
  };
  const found = sources.filter((source) => has(namesOf(source)));
  const exact = (source) => Number(source.names.includes(words));
  const covered = new Set(found.flatMap((source) => source.kernels));
  const others = kernels.filter((kernel) => !covered.has(kernel) && has((kernel.names ??= textOf(kernel))));
  const numbered = kernels.filter((kernel) => `#${kernel.step}` === words);
  return [
    ...numbered.map((kernel) => ({ kernel })),
    ...found.sort((a, b) => exact(b) - exact(a)).map((source) => ({ source, kernel: busiest(source.kernels) })),
    ...others.map((kernel) => ({ kernel })),
  ];
}

/** Of a convolution's kernels, say, the one that does the products and not the one that pads. */
const busiest = (some) => some.reduce((best, kernel) => (kernel.flops > best.flops ? kernel : best), some[0]);

class SearchView {
  found = [];

  constructor() {
    this.box = $("#search");
    this.box.addEventListener("input", () => this.search());
    this.box.addEventListener("keydown", (event) => event.key === "Enter" && this.step(event.shiftKey ? -1 : 1));
    $("#previous").addEventListener("click", () => this.step(-1));
    $("#next").addEventListener("click", () => this.step(1));
    document.addEventListener("keydown", (event) => this.press(event));
  }

  /** The place among the matches of what is chosen, or -1. */
  get at() {
    const { chosen, source } = state;
    return this.found.findIndex((match) => (source ? match.source === source : chosen && match.kernel === chosen));
  }

  search() {
    const words = this.box.value.trim().toLowerCase();
    this.found = words ? findMatches(words) : [];
    state.matches = words ? new Set(this.found.flatMap((match) => match.source?.kernels ?? match.kernel)) : null;
    this.fresh = true;
    this.show();
    tell("onSearch");
  }

  step(direction) {
    const { length } = this.found;
    if (!length) return;
    const from = this.fresh || this.at < 0 ? Math.min(-direction, 0) : this.at;
    const { kernel, source } = this.found[(from + direction + length) % length];
    choose(kernel, null, source);
  }

  onChoice() {
    this.fresh = false;
    this.show();
  }

  show() {
    const [at, { length }] = [this.fresh ? -1 : this.at, this.found];
    const total = length === 1 ? "1 match" : `${length ? whole(length) : "no"} matches`;
    fill($("#matches"), state.matches && (at < 0 ? total : `match ${whole(at + 1)} of ${whole(length)}`));
    $("#steps").hidden = !length;
  }

  press(event) {
    const { box } = this;
    if (event.key === "/" && event.target !== box) {
      event.preventDefault();
      box.focus();
      box.select();
    } else if (event.key === "Escape") {
      box.value = "";
      if (state.matches) this.search();
      else choose(null);
    }
  }
}
