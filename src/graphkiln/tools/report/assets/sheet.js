// In a narrow window the details are a sheet over the bottom of the page. This keeps what matters above it.

class Sheet {
  constructor() {
    $("main").addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && this.uncover(target));
    // On a phone the height alone changes as the page scrolls, which must not scroll it back.
    let width = innerWidth;
    addEventListener("resize", () => width !== (width = innerWidth) && this.onChoice());
  }

  /** Show the view in which the kernel was chosen or, if that was elsewhere, the graph. */
  onChoice(origin) {
    const focused = document.activeElement.closest("main .card");
    if (state.chosen) this.uncover(origin?.card ?? focused ?? $("#graph"));
  }

  /** The page's scroll padding leaves out the sheet, and no view is taller than the rest. */
  uncover(part) {
    if (getComputedStyle($("#details")).position === "fixed") part.scrollIntoView({ block: "nearest" });
  }
}
