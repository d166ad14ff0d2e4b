// The graph: kernels with the nodes that they fused, the tensors between them, and the branches and loops around them.

const NARROWEST = 160, WIDEST = 270, LINE = 14, MOST_NODES = 4;
// Below this scale, text could not be read.
const READABLE = 0.4;

/** Without PyTorch's namespace and overload. */
const operatorOf = (source) => shorten(source.operator.replace(/^aten\.(\w+)\.\w+$/, "$1"), 18);

class GraphView extends Surface {
  scrolls = true;

  constructor() {
    super("#graph");
    const { vertices, edges } = data.graph;
    // One width looks tidier than many. It suits most of the kernels.
    const need = (kernel) =>
      most(kernel.sources, (node) => 28 + 6 * (node.name + operatorOf(node)).length, 76 + 7.6 * nameOf(kernel).length);
    const needs = kernels.map(need);
    this.kernelWidth = clamp(needs.sort((a, b) => a - b)[Math.floor(0.9 * needs.length)], NARROWEST, WIDEST);
    for (const vertex of vertices) this.prepare(vertex);
    Object.assign(this, layOut(data.graph), { vertices, edges, dearest: most(kernels, costOf) });
    for (const edge of edges) {
      [edge.from, edge.to] = [vertices[edge.source], vertices[edge.target]];
      if (edge.from.kernel) edge.from.types.add(edge.label);
      if (!edge.carried && !edge.wires.length) {
        edge.from.farTargets.add(edge.to);
        edge.to.farSources.add(edge.from);
      }
    }
    const families = [...new Set(kernels.map((kernel) => kernel.family))].sort();
    fill(
      this.card.querySelector(".legend"),
      families.map((family) => key(family, family)),
      edges.some((edge) => edge.carried) && key("wire", "to the next trip", "dashed"),
    );
    const widen = button("button.word.widen", "Wide", () => (widen.ariaPressed = $("#views").classList.toggle("wide")));
    widen.ariaPressed = false;
    this.tools.append(widen);
  }

  prepare(vertex) {
    const kernel = kernels[vertex.step];
    if (kernel) {
      const shown = kernel.sources.length > MOST_NODES ? kernel.sources.slice(0, MOST_NODES - 1) : kernel.sources;
      const more = kernel.sources.length - shown.length;
      vertex.operators = shown.map(operatorOf);
      vertex.lines = [kernel.kind, ...shown.map(({ name }) => name), ...(more ? [`and ${whole(more)} more`] : [])];
      kernel.vertex = vertex;
    }
    const labelled = most(vertex.lines, (line) => 30 + 6 * line.length, 30 + 8 * vertex.lines[0].length);
    const width = kernel ? this.kernelWidth : clamp(labelled, 84, WIDEST);
    const height = 14 + LINE * vertex.lines.length + (kernel ? 4 : 0);
    Object.assign(vertex, { kernel, width, height, types: new Set(), farSources: new Set(), farTargets: new Set() });
  }

  /** All of a small graph, or the start of a large one. */
  start() {
    this.fit();
    if (this.scale >= 0.62 || !kernels.length) return;
    this.scale = clamp((this.width - 40) / this.size.width, 0.78, 0.92);
    const first = this.vertices.filter((vertex) => vertex.y < this.height / this.scale).map((vertex) => vertex.x);
    this.centre({ x: first.sort((a, b) => a - b)[first.length >> 1] ?? 0, y: 0, height: 0 });
  }

  centre(vertex) {
    this.left = this.width / 2 - vertex.x * this.scale;
    this.top = this.height / 2 - (vertex.y + vertex.height / 2) * this.scale;
    this.settle();
  }

  /** Leave no empty margin while a part of the graph is out of sight. */
  settle() {
    const place = (at, room, needed) => (needed < room - 32 ? (room - needed) / 2 : clamp(at, room - needed - 16, 16));
    this.left = place(this.left, this.width, this.size.width * this.scale);
    this.top = place(this.top, this.height, this.size.height * this.scale);
    this.keepInSight();
  }

  /** A graph has empty corners. If no vertex is in sight, go the shortest way to one, and sideways if that will do. */
  keepInSight() {
    const way = (at, size, room) => clamp(at, Math.min(8, room - size - 8), Math.max(room - size - 8, 8)) - at;
    let best = { dx: 0, dy: 0, cost: Infinity };
    for (const { x, y, width, height } of this.vertices) {
      const dx = way(this.left + (x - width / 2) * this.scale, width * this.scale, this.width);
      const dy = way(this.top + y * this.scale, height * this.scale, this.height);
      const cost = Math.abs(dx) + 1000 * Math.abs(dy);
      if (cost < best.cost) best = { dx, dy, cost };
    }
    this.left += best.dx;
    this.top += best.dy;
  }

  get fitting() {
    return Math.min((this.width - 36) / this.size.width, (this.height - 36) / this.size.height, 1);
  }

  fit() {
    this.scale = this.fitting;
    this.centre({ x: 0, y: 0, height: 0 });
  }

  pan(dx, dy) {
    // All of the graph stays in sight, or else enough to fill half of the view.
    const place = (at, room, needed) => clamp(at, Math.min(room / 2 - needed, 0), Math.max(room - needed, room / 2));
    this.left = place(this.left + dx, this.width, this.size.width * this.scale);
    this.top = place(this.top + dy, this.height, this.size.height * this.scale);
    this.keepInSight();
  }

  zoom(factor, x, y) {
    const change = clamp(this.scale * factor, Math.min(this.fitting, READABLE), 2.5) / this.scale;
    this.scale *= change;
    this.pan((x - this.left) * (1 - change), (y - this.top) * (1 - change));
  }

  onChoice(origin) {
    if (!this.scale) this.start();
    if (state.chosen && origin !== this && this.scale < READABLE) {
      this.scale = 0.85;
      this.centre(state.chosen.vertex);
    }
    super.onChoice(origin);
  }

  reveal({ vertex }) {
    const [x, y] = [this.left + vertex.x * this.scale, this.top + vertex.y * this.scale];
    const [half, height] = [(vertex.width / 2) * this.scale, vertex.height * this.scale];
    if (x < half || x > this.width - half || y < 30 || y + height > this.height - 30) this.centre(vertex);
  }

  hit(x, y) {
    const [u, v, slack] = [(x - this.left) / this.scale, (y - this.top) / this.scale, 1 / this.scale];
    const vertex = this.vertices.find(
      (box) => Math.abs(u - box.x) <= box.width / 2 + slack && v >= box.y - slack && v <= box.y + box.height + slack,
    );
    if (!vertex?.kernel) return vertex && { lines: [vertex.role, ...vertex.lines] };
    const refusals = vertex.kernel.refusals.slice(0, 3).map(([node, why]) => `Not ${shorten(node, 50)}: ${why}`);
    return { kernel: vertex.kernel, lines: [...describe(vertex.kernel), ...refusals] };
  }

  draw(pen) {
    if (!this.scale) this.start();
    const [width, height] = this.drawnSize ?? [this.width, this.height];
    if (width !== this.width || height !== this.height) {
      this.left += (this.width - width) / 2;
      this.settle();
      if (state.chosen) this.reveal(state.chosen);
    }
    this.drawnSize = [this.width, this.height];
    const { scale } = this;
    const [left, top] = [-this.left / scale, -this.top / scale];
    const [right, bottom] = [left + this.width / scale, top + this.height / scale];
    const shows = (box) =>
      Math.abs(box.x - clamp(box.x, left, right)) < box.width && box.y < bottom + 20 && box.y + box.height > top - 40;
    pen.translate(this.left, this.top);
    pen.scale(scale, scale);
    for (const block of this.blocks.filter(shows)) this.drawBlock(pen, block);

    const chosen = state.chosen?.vertex;
    const own = this.edges.filter((edge) => edge.from === chosen || edge.to === chosen);
    const inSight = (wire) => wire.points[0][1] < bottom && wire.points.at(-1)[1] > top;
    this.drawWires(pen, this.wires.filter(inSight), "wire", 1.1);
    this.drawLeaps(pen, this.edges.filter((edge) => edge.carried), "wire");
    this.drawWires(pen, [...wiresOf(own)].filter(inSight), "ink", 1.6);
    this.drawLeaps(pen, own.filter((edge) => !edge.wires.length), "ink");

    for (const vertex of this.vertices.filter(shows)) {
      pen.globalAlpha = !state.matches || state.matches.has(vertex.kernel) ? 1 : 2 * FADED;
      if (scale < READABLE) this.drawMark(pen, vertex, vertex.kernel?.family ?? "soft", 1.5);
      else this.drawVertex(pen, vertex);
    }
    pen.globalAlpha = 1;
    if (chosen && scale < READABLE) this.drawMark(pen, chosen, "chosen", 7);
  }

  drawBlock(pen, block) {
    pen.beginPath();
    pen.roundRect(block.x - block.width / 2, block.y, block.width, block.height, 10);
    Object.assign(pen, { fillStyle: `${colour("other")}12`, strokeStyle: colour("other"), lineWidth: 1 });
    pen.fill();
    pen.stroke();
    pen.font = font(11, 600);
    write(pen, block.title, block.x - block.width / 2 + 10, block.y + 14);
  }

  drawWires(pen, wires, shade, width) {
    Object.assign(pen, { strokeStyle: colour(shade), fillStyle: colour(shade) });
    pen.lineWidth = Math.max(width, 0.5 / this.scale);
    pen.beginPath();
    for (const { points } of wires) {
      pen.moveTo(...points[0]);
      points.slice(1).forEach(([x, y], n) => {
        const [lastX, lastY] = points[n];
        if (x !== lastX && this.scale > 0.1) pen.bezierCurveTo(lastX, y - 4, x, lastY + 20, x, y - 4);
        pen.lineTo(x, y);
      });
    }
    pen.stroke();
    if (this.scale < READABLE) return;
    pen.beginPath();
    for (const { to } of wires.filter((wire) => wire.to.role)) {
      pen.moveTo(to.x, to.y);
      pen.lineTo(to.x - 3.5, to.y - 6);
      pen.lineTo(to.x + 3.5, to.y - 6);
    }
    pen.fill();
  }

  /** Edges that have no wires: round the side, from one end straight to the other. */
  drawLeaps(pen, edges, shade) {
    // Dashes are laid along all of a curve, in sight or not, so a long one is drawn plain.
    for (const { from, to, carried } of edges) {
      const [x1, y1, x2, y2] = [from, to].flatMap((box) => [box.x + box.width / 2, box.y + box.height / 2]);
      const [out, short] = [Math.max(x1, x2) + 44, Math.abs(y1 - y2) < 5000];
      Object.assign(pen, { strokeStyle: colour(shade), lineWidth: 1.1 });
      pen.setLineDash(carried && short ? [5, 4] : []);
      pen.beginPath();
      pen.moveTo(x1, y1 + 6);
      if (Math.abs(y1 - y2) < 300) {
        pen.bezierCurveTo(out, y1 + 12, out, y2 - 12, x2, y2 - 6);
      } else {
        pen.arcTo(out, y1 + 6, out, y2, 14);
        pen.arcTo(out, y2 - 6, x2, y2 - 6, 14);
        pen.lineTo(x2, y2 - 6);
      }
      pen.stroke();
    }
    pen.setLineDash([]);
  }

  drawMark(pen, vertex, shade, pixels) {
    const width = Math.max(vertex.width, (4 * pixels) / this.scale);
    const height = Math.max(vertex.height, pixels / this.scale);
    pen.fillStyle = colour(shade);
    pen.fillRect(vertex.x - width / 2, vertex.y + (vertex.height - height) / 2, width, height);
  }

  drawVertex(pen, vertex) {
    const { kernel, x, y, width, height } = vertex;
    const [left, isChosen] = [x - width / 2, kernel === state.chosen];
    const shade = isChosen ? "chosen" : (kernel?.family ?? (vertex.role === "control" ? "other" : "soft"));
    pen.beginPath();
    pen.roundRect(left, y, width, height, kernel ? 6 : height / 2);
    for (const paint of [colour("card"), `${colour(shade)}1c`]) {
      pen.fillStyle = paint;
      pen.fill();
    }
    Object.assign(pen, { strokeStyle: colour(shade), lineWidth: isChosen ? 3 : 1 });
    pen.stroke();

    // Fitting text is the slow part of drawing, so it is done once.
    vertex.texts ??= this.fitTexts(pen, vertex);
    Object.assign(pen, { strokeStyle: colour("well"), lineWidth: 3, lineJoin: "round" });
    for (const [style, text, textX, textY, ...look] of vertex.texts) {
      pen.font = style;
      // Outside the box, text needs a halo against the wires.
      if (textY < y || textY > y + height) Object.assign(pen, { textAlign: "left" }).strokeText(text, textX, textY);
      write(pen, text, textX, textY, ...look);
    }
    if (kernel && profile && this.dearest) {
      pen.fillStyle = colour(shade);
      pen.fillRect(left + 9, y + height - 6, ((width - 18) * costOf(kernel)) / this.dearest, 2.5);
    }
  }

  fitTexts(pen, vertex) {
    const { kernel, lines, x, y, width, height } = vertex;
    const [left, texts] = [x - width / 2 + 9, []];
    const add = (style, text, room, keepEnd, ...place) => {
      pen.font = style;
      texts.push([style, fitted(pen, text, room, keepEnd), ...place]);
    };
    if (kernel) {
      const time = kernel.ms === undefined ? "" : duration(kernel.ms);
      add(font(12, 600), nameOf(kernel), width - 18 - (time ? 50 : 0), false, left, y + 14, "ink");
      add(font(11), time, 60, false, left + width - 18, y + 14, "soft", "right");
    } else {
      add(font(12, 600), lines[0], width - 24, true, x, y + 14, "ink", "center");
    }
    lines.slice(1).forEach((line, n) => {
      const place = kernel ? [left, y + 29 + LINE * n] : [x, y + 28 + LINE * n, "soft", "center"];
      const operator = vertex.operators?.[n];
      if (operator) add(font(11), operator, width / 2, false, left + width - 18, place[1], "ink", "right");
      add(font(11), line, width - 18 - (operator ? pen.measureText(operator).width + 8 : 0), Boolean(kernel), ...place);
    });
    const types = [...vertex.types].join(", ").replace(/\b(bf|f|u|i)(?:loat|int|nt)(?=\d)/g, "$1");
    add(font(10.5), types, Math.max(width / 2 + 10, 124), false, x + 8, y + height + 10);
    const noteFar = (word, [first, ...rest], noteY) => {
      if (!first) return;
      const name = rest.length ? `${whole(rest.length + 1)} far off` : (first.kernel?.step ?? first.lines[0]);
      add(font(10.5), `${word} ${name}`, width / 2 - 14, false, left, noteY);
    };
    noteFar("from", vertex.farSources, y - 8);
    noteFar("to", vertex.farTargets, y + height + 10);
    return texts;
  }
}

function wiresOf(edges) {
  const found = new Set();
  for (let wire of edges.flatMap((edge) => edge.wires)) {
    for (; wire && !found.has(wire); wire = wire.previous) found.add(wire);
  }
  return found;
}
