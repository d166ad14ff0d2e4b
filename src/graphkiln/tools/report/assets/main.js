// Starting the views, and following the theme and the address.

function followTheme() {
  const [root, system] = [document.documentElement, matchMedia("(prefers-color-scheme: dark)")];
  const use = (dark) => {
    root.dataset.theme = dark ? "dark" : "light";
    palette.clear();
    tell("onTheme");
  };
  system.addEventListener("change", () => use(system.matches));
  $("#theme").addEventListener("click", () => use(root.dataset.theme !== "dark"));
  use(system.matches);
}

/** An address that ends in #kernel-12 opens with that kernel chosen, and the address follows the choice. */
function followAddress() {
  const read = () => choose(kernels[Number(/^#kernel-(\d+)$/.exec(location.hash)?.[1])]);
  addEventListener("hashchange", read);
  read();
  views.push({
    onChoice() {
      const address = new URL(location.href);
      address.hash = state.chosen ? `kernel-${state.chosen.step}` : "";
      if (address.href !== location.href) history.replaceState(null, "", address);
    },
  });
}

followTheme();
showSummary();
views.push(new GraphView(), new MemoryView(), new LanesView(), new RooflineView(), new TableView(), new DetailsView());
views.push(new SearchView(), new Sheet());
followAddress();
