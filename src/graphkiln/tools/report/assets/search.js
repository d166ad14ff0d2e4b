// Finding kernels by number, or by any part of their kind or of the name of a node or tensor.

function followSearch() {
  const box = $("#search");
  const textOf = (kernel) => {
    const tensors = [...kernel.inputs, ...kernel.weights, ...kernel.outputs].map(([name]) => name);
    return [kernel.kind, kernel.group, ...kernel.nodes, ...kernel.absorbed, ...tensors].join("\n").toLowerCase();
  };
  const search = () => {
    const words = box.value.trim().toLowerCase();
    const found = (kernel) => `#${kernel.step}` === words || (kernel.text ??= textOf(kernel)).includes(words);
    state.matches = words ? new Set(kernels.filter(found)) : null;
    fill($("#matches"), state.matches && `${whole(state.matches.size)} found`);
    tell("onSearch");
  };
  box.addEventListener("input", search);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !state.matches?.size) return;
    const found = [...state.matches];
    const at = found.indexOf(state.chosen);
    choose(event.shiftKey ? found.at(Math.max(at, 0) - 1) : found[(at + 1) % found.length]);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== box) {
      event.preventDefault();
      box.focus();
      box.select();
    } else if (event.key === "Escape") {
      box.value = "";
      if (state.matches) search();
      else choose(null);
    }
  });
}
