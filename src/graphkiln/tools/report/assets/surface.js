// What the canvas views share: drawing on demand, the pointer, the keyboard, tooltips and axes.

const FADED = 0.15;
const palette = new Map();

function colour(name) {
  return entry(palette, name, () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
}

const font = (size, weight = 400, family = "sans") => `${weight} ${size}px ${colour(family)}`;

function showTip(lines, event) {
  const tip = $("#tip");
  tip.hidden = !lines;
  if (!lines) return;
  fill(tip, lines.filter(Boolean).map((line) => element("div", shorten(line, 240))));
  const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - Math.min(400, innerWidth))}px`;
  tip.style.top = `${below ? event.clientY + 16 : event.clientY - 10 - tip.offsetHeight}px`;
}

/**
 * A subclass has `draw(pen)` and `hit(x, y)`, which gives `{kernel, lines}` or nothing.
 * One that can be moved also has `pan(dx, dy)`, `zoom(factor, x, y)`, `fit()` and `reveal(kernel)`.
 */
class Surface {
  constructor(id) {
    this.card = $(id);
    this.canvas = this.card.querySelector("canvas");
    this.caption = this.card.querySelector(".caption");
    new ResizeObserver(() => this.paint()).observe(this.canvas);
    this.followPointer();
    this.canvas.addEventListener("keydown", (event) => this.press(event));
    if (this.zoom) this.addTools();
  }

  get width() { return this.canvas.clientWidth; }
  get height() { return this.canvas.clientHeight; }

  onChoice(origin) {
    if (state.chosen && origin !== this) this.reveal?.(state.chosen);
    this.redraw();
  }

  onSearch() { this.redraw(); }
  onTheme() { this.redraw(); }

  redraw() {
    this.pending ||= requestAnimationFrame(() => {
      this.pending = 0;
      this.paint();
    });
  }

  paint() {
    const { canvas, width, height } = this;
    if (!width || !height) return;
    [canvas.width, canvas.height] = [width, height].map((n) => Math.round(n * devicePixelRatio));
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    pen.font = font(11);
    this.draw(pen);
  }

  /** Show why there is nothing to draw or, given null, the canvas again. */
  explain(words) {
    fill(this.card.querySelector(".empty"), words).hidden = !words;
    this.canvas.hidden = Boolean(words);
    if (this.tools) this.tools.hidden = Boolean(words);
  }

  magnify(factor) {
    if (factor) this.zoom(factor, this.width / 2, this.height / 2);
    else this.fit();
    if (factor && state.chosen) this.reveal(state.chosen);
    this.redraw();
  }

  addTools() {
    this.tools = element(
      "span.tools",
      button("button", "−", () => this.magnify(1 / 1.6), "Zoom out"),
      button("button", "+", () => this.magnify(1.6), "Zoom in"),
      button("button.word", "Fit", () => this.magnify(0), "Fit all of it"),
    );
    this.card.querySelector("header").append(this.tools);
    this.canvas.addEventListener("wheel", (event) => this.turn(event), { passive: false });
  }

  /** A plain wheel scrolls the page, unless it is over a graph that has the focus. */
  turn(event) {
    const unit = event.deltaMode ? 30 : 1;
    if (event.ctrlKey || event.metaKey) {
      this.zoom(Math.exp(clamp(-event.deltaY * unit, -40, 40) / 100), event.offsetX, event.offsetY);
    } else if (this.scrolls && document.activeElement === this.canvas) {
      this.pan(-event.deltaX * unit, -event.deltaY * unit);
    } else {
      return;
    }
    event.preventDefault();
    showTip(null);
    this.redraw();
  }

  followPointer() {
    const { canvas } = this;
    let grip = null;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      grip = { x: event.clientX, y: event.clientY, moved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      const [dx, dy] = grip ? [event.clientX - grip.x, event.clientY - grip.y] : [0, 0];
      if (this.pan && grip && (grip.moved || Math.hypot(dx, dy) > 4)) {
        grip = { x: event.clientX, y: event.clientY, moved: true };
        this.pan(dx, dy);
        this.redraw();
      }
      const found = grip?.moved ? null : this.hit(event.offsetX, event.offsetY);
      canvas.style.cursor = grip?.moved ? "grabbing" : found?.kernel ? "pointer" : this.pan ? "grab" : "";
      showTip(found?.lines, event);
    });
    canvas.addEventListener("pointerup", (event) => {
      if (grip && !grip.moved) choose(this.hit(event.offsetX, event.offsetY)?.kernel, this);
      grip = null;
    });
    canvas.addEventListener("pointerleave", () => {
      grip = null;
      showTip(null);
    });
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    const factor = { "+": 1.6, "=": 1.6, "-": 1 / 1.6, 0: 0 }[event.key];
    if (arrow && event.shiftKey && this.pan) this.pan(-80 * arrow[0], -80 * arrow[1]);
    else if (arrow) chooseBeside(matching(), arrow[0] + arrow[1]);
    else if (factor !== undefined && this.zoom) this.magnify(factor);
    else return;
    event.preventDefault();
    this.redraw();
  }
}

/** A window onto the range from 0 to `total`, which `place` lays between two pixels. */
class Axis {
  constructor(total, narrowest) {
    this.total = total || 1;
    this.narrowest = Math.min(narrowest, this.total);
    this.fit();
  }

  place(from, to) { Object.assign(this, { from, to }); }
  fit() { this.show(0, this.total); }
  pixel(value) { return this.from + ((value - this.start) / this.length) * (this.to - this.from); }
  value(pixel) { return this.start + ((pixel - this.from) / (this.to - this.from)) * this.length; }
  pan(pixels) { this.show(this.value(this.from - pixels), this.length); }
  covers(start, end) { return end >= this.start && start <= this.start + this.length; }

  show(start, length) {
    this.length = length;
    this.start = clamp(start, 0, this.total - length);
  }

  zoom(factor, pixel) {
    const [pivot, length] = [this.value(pixel), clamp(this.length / factor, this.narrowest, this.total)];
    this.show(pivot - ((pivot - this.start) * length) / this.length, length);
  }

  reveal(value) {
    if (!this.covers(value, value)) this.show(value - this.length / 2, this.length);
  }

  /** Round values about this many pixels apart, in base 10 or base 2. */
  ticks(pixels, base = 10) {
    const rough = Math.max((this.length * pixels) / Math.max(Math.abs(this.to - this.from), pixels), 1);
    const unit = base ** Math.floor(Math.log(rough) / Math.log(base));
    const step = unit * ([1, 2, 5].find((factor) => unit * factor >= rough) ?? 10);
    const found = [];
    for (let n = Math.ceil(this.start / step); n * step <= this.start + this.length; n++) found.push(n * step);
    return found;
  }
}

function stroke(pen, points, shade, width = 1, dash = []) {
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  Object.assign(pen, { strokeStyle: colour(shade), lineWidth: width });
  pen.setLineDash(dash);
  pen.stroke();
  pen.setLineDash([]);
}

function write(pen, text, x, y, shade = "soft", align = "left") {
  Object.assign(pen, { fillStyle: colour(shade), textAlign: align });
  pen.fillText(text, x, y);
}

/** As much of the text as fits. Names differ most at their ends, so `keepEnd` cuts the start instead. */
function fitted(pen, text, width, keepEnd = false) {
  for (let length = Math.min(text.length, Math.ceil(width / 3)); length > 0; ) {
    const cut = length === text.length ? text : keepEnd ? `…${text.slice(-length)}` : `${text.slice(0, length)}…`;
    const needed = pen.measureText(cut).width;
    if (needed <= width) return cut;
    length = Math.min(length - 1, Math.ceil((length * width) / needed));
  }
  return "";
}

function clip(pen, left, top, right, bottom) {
  pen.beginPath();
  pen.rect(left, top, right - left, bottom - top);
  pen.clip();
}
