// The kernels as a sortable table. Only the rows in sight exist.

const ROW_HEIGHT = 26, ROWS_MADE = 40;
const MOVES = { ArrowUp: -1, ArrowDown: 1, PageUp: -15, PageDown: 15, Home: -Infinity, End: Infinity };

const numeric = (title, width, field, show) => ({ title, width, show, numeric: true, value: (x) => x[field] });
const nodesOf = (kernel) => kernel.sources.slice(0, 8).map(({ name }) => name).join(", ");
const COLUMNS = [
  numeric("#", 52, "step", String),
  { title: "Kind", width: 190, value: (kernel) => kernel.kind, show: (kind, kernel) => [swatch(kernel.family), kind] },
  { title: "Source nodes", value: nodesOf, show: String },
  data.streams > 1 && numeric("Stream", 72, "stream", String),
  profile && numeric("Time", 72, "ms", duration),
  profile && numeric("Share", 66, "share", percent),
  numeric("Arithmetic", 100, "flops", flops),
  numeric("Moves", 80, "bytes", bytes),
  { title: "Bound by", width: 84, value: (kernel) => kernel.bound ?? "–", show: String },
  profile && numeric("GFLOP/s", 82, "gflops", rate),
  profile && numeric("Of peak", 76, "ofPeak", percent),
  profile && numeric("GB/s", 62, "gigabytes", rate),
  !profile && { title: "Strategy", value: (kernel) => kernel.strategy, show: String },
].filter(Boolean);

class TableView {
  constructor() {
    this.card = $("#table");
    this.scroller = $("#table .scroller");
    this.heads = COLUMNS.map((column) => {
      const sorter = button("button", column.title, () => this.sort(column));
      const head = element(column.numeric ? "th.number" : "th", sorter);
      if (column.width) head.style.width = `${column.width}px`;
      return head;
    });
    fill($("#table thead tr"), this.heads);
    this.scroller.addEventListener("scroll", () => this.show());
    this.scroller.addEventListener("keydown", (event) => {
      const direction = MOVES[event.key];
      if (!direction) return;
      event.preventDefault();
      chooseBeside(this.rows, direction);
    });
    this.sort(COLUMNS.find((column) => column.title === "Time") ?? COLUMNS[0]);
  }

  sort(column) {
    this.sign = column === this.column ? -this.sign : column.numeric && column !== COLUMNS[0] ? -1 : 1;
    this.column = column;
    for (const head of this.heads) head.ariaSort = null;
    this.heads[COLUMNS.indexOf(column)].ariaSort = this.sign > 0 ? "ascending" : "descending";
    this.list();
  }

  onSearch() {
    this.list();
    this.onChoice();
  }

  list() {
    const { column, sign } = this;
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = column.numeric ? (a, b) => a - b : collator.compare;
    // A formula, or the time of a kernel that never ran, counts as less than any number.
    const rank = (value) => (column.numeric && typeof value !== "number" ? -1 : value);
    const keyed = matching().map((kernel) => [rank(column.value(kernel)), kernel]);
    this.rows = keyed.sort(([a], [b]) => sign * compare(a, b)).map(([, kernel]) => kernel);
    fill($("#table .caption"), state.matches && `${whole(this.rows.length)} of `, count(kernels.length, "kernel"));
    $("#table table").ariaRowCount = this.rows.length + 1;
    this.scroller.scrollTop = 0;
    this.show();
  }

  onChoice(origin) {
    const [at, { scroller }] = [this.rows.indexOf(state.chosen) * ROW_HEIGHT, this];
    const room = scroller.clientHeight - 2 * ROW_HEIGHT - 4;
    if (at >= 0 && origin !== this) scroller.scrollTop = clamp(scroller.scrollTop, at - room, at);
    this.show();
  }

  show() {
    const first = Math.max(Math.floor(this.scroller.scrollTop / ROW_HEIGHT) - 10, 0);
    const shown = this.rows.slice(first, first + ROWS_MADE);
    const spacer = (rows) => {
      const made = element("tr");
      made.style.height = `${rows * ROW_HEIGHT}px`;
      made.ariaHidden = true;
      return made;
    };
    const rows = shown.map((kernel, n) => this.row(kernel, first + n));
    $("#table tbody").replaceChildren(spacer(first), ...rows, spacer(this.rows.length - first - shown.length));
  }

  row(kernel, index) {
    const cells = COLUMNS.map((column) => {
      const value = column.value(kernel) ?? null;
      return element(column.numeric ? "td.number" : "td", value === null ? "–" : column.show(value, kernel));
    });
    const row = button("tr.row", cells, () => choose(kernel, this));
    return Object.assign(row, { ariaCurrent: kernel === state.chosen, ariaRowIndex: index + 2 });
  }
}
