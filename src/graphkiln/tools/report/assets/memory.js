// The memory map of one pool: each buffer's bytes against the kernels for which it holds them.

const inPool = (pool) => (pools.length > 1 ? ` in ${pool.name}` : "");

/** The source's name for what a buffer holds, and the buffer's own, which other tools print. */
const titleOf = ({ name }) => (tensorIn(name) === name ? name : `${tensorIn(name)} (from ${name})`);

/** A buffer that is alive at the peak. It chooses the kernel that wrote it. */
function aliveLine(buffer) {
  const { step, amount } = buffer.pool.peak;
  const writer = kernels[buffer.writers.findLast((one) => one <= step) ?? step];
  const row = Object.assign(button("button.ranked.pick", [], () => choose(writer)), { title: titleOf(buffer) });
  const shared = buffer.note.startsWith("in place") && writer.step === step ? "in place, " : "";
  return ranked(row, writer.family, tensorIn(buffer.name), shared + bytes(buffer.size), buffer.size / amount);
}

class MemoryView extends Surface {
  constructor() {
    super("#memory");
    this.steps = new Axis(kernels.length, 6);
    this.menu = fill(this.card.querySelector("select"), pools.map((pool) => element("option", shorten(pool.name, 40))));
    this.menu.hidden = pools.length < 2 && !pools[0]?.lent;
    this.menu.addEventListener("change", () => this.open(pools[this.menu.selectedIndex]));
    $("#peak").hidden = true;
    if (pools.length) this.open(pools[0]);
    else this.explain("The model has no temporary buffers.");
  }

  open(pool) {
    const known = pool.arena !== null;
    Object.assign(this, { pool, offsets: new Axis(1.04 * pool.arena, 64) });
    this.menu.selectedIndex = pools.indexOf(pool);
    this.explain(known ? null : "The sizes in this pool depend on data, and no profiled run measured them.");
    const bounds = pool.atUpperBounds ? ", planned for the upper bounds" : "";
    fill(this.caption, count(pool.buffers.length, "buffer"), known && ` in ${bytes(pool.arena)}${bounds}`);
    const keys = known && [
      key("chosen", "written"),
      key("read", "read"),
      key("ink", "live bytes", "solid"),
      key("brand", `lower bound, ${bytes(pool.bound)}`, "dashed"),
    ];
    const { peak } = pool;
    const toPeak = (words) => button("button.link", words, () => choose(kernels[peak.step]));
    const place = peak && `${bytes(peak.amount)} at kernel ${peak.step}`;
    fill(this.card.querySelector(".legend"), keys, peak && toPeak(`▼ peak, ${place}`));
    $("#peak").hidden = !peak;
    if (peak) fill($("#peak .body"), toPeak(place + inPool(pool)), listing("Buffers", peak.alive, aliveLine));
    this.redraw();
  }

  pan(dx, dy) {
    this.steps.pan(dx);
    this.offsets.pan(dy);
  }

  /** Over the labels of the offsets, it is those that zoom. */
  zoom(factor, x, y) {
    if (x < this.steps.from) this.offsets.zoom(factor, y);
    else this.steps.zoom(factor, x);
  }

  fit() {
    this.steps.fit();
    this.offsets.fit();
  }

  reveal(kernel) {
    const used = [...kernel.writes, ...kernel.reads].map((buffer) => buffer.pool);
    if (used.length && !used.includes(this.pool)) this.open(used[0]);
    this.steps.reveal(kernel.step + 0.5);
  }

  /** Left, top, width and height, in pixels, of each span in sight. None is thinner than `thinnest`. */
  rectangles(buffer, thinnest) {
    const { steps, offsets } = this;
    return buffer.spans.filter((span) => steps.covers(...span)).map(([start, end]) => {
      const [left, bottom] = [steps.pixel(start), offsets.pixel(buffer.offset)];
      const height = Math.max(bottom - offsets.pixel(buffer.offset + buffer.size), thinnest);
      return [left, bottom - height, Math.max(steps.pixel(end) - left, thinnest), height];
    });
  }

  hit(x, y) {
    const step = Math.floor(this.steps.value(x));
    if (x < this.steps.from || !kernels[step]) return null;
    const inside = ([left, top, width, height]) => x >= left && x <= left + width && y >= top && y <= top + height;
    const buffer = this.pool.buffers.findLast((one) => this.rectangles(one, 3).some(inside));
    const live = `${bytes(this.pool.live.findLast(([from]) => from <= step)?.[1] ?? 0)} live at kernel ${step}`;
    if (!buffer) return { kernel: kernels[step], lines: [nameOf(kernels[step]), live] };
    const kernel = kernels[buffer.writers.findLast((writer) => writer <= step) ?? buffer.writers[0] ?? step];
    const place = `${bytes(buffer.size)} at offset ${whole(buffer.offset)}`;
    return { kernel, lines: [titleOf(buffer), place, `written by ${nameOf(kernel)}`, buffer.note, live] };
  }

  draw(pen) {
    const { steps, offsets, pool } = this;
    const [left, right, top, bottom] = [64, this.width - 14, 12, this.height - 20];
    steps.place(left, right);
    offsets.place(bottom, top);
    for (const offset of offsets.ticks(26, 2)) {
      const y = Math.round(offsets.pixel(offset)) + 0.5;
      stroke(pen, [[left, y], [right, y]], "line");
      write(pen, bytes(offset), left - 7, y, "soft", "right");
    }
    for (const step of steps.ticks(48).filter((n) => n < kernels.length)) {
      write(pen, whole(step), steps.pixel(step + 0.5), bottom + 12, "soft", "center");
    }
    write(pen, "kernel", left - 12, bottom + 12, "soft", "right");
    clip(pen, left, 0, right + 4, bottom + 1);

    for (const buffer of pool.buffers) {
      const writer = kernels[buffer.writers[0]];
      pen.globalAlpha = !matches(writer) ? FADED : state.chosen ? 0.45 : 0.7;
      this.drawBuffer(pen, buffer, writer?.family ?? "other");
    }
    pen.globalAlpha = 1;
    this.drawLive(pen);
    stroke(pen, [left, right].map((x) => [x, offsets.pixel(pool.bound)]), "brand", 1.25, [5, 4]);
    if (state.chosen) this.drawChoice(pen, state.chosen, top, bottom);
    if (pool.peak) this.drawPeak(pen, pool.peak, bottom);
  }

  drawPeak(pen, { step, amount }, bottom) {
    const [x, y] = [this.steps.pixel(step + 0.5), Math.max(this.offsets.pixel(amount), 12)];
    stroke(pen, [[x, y], [x, bottom]], "ink", 1, [2, 3]);
    pen.beginPath();
    for (const [dx, dy] of [[0, -1], [-5, -10], [5, -10]]) pen.lineTo(x + dx, y + dy);
    pen.fillStyle = colour("brand");
    pen.fill();
    const onLeft = x > this.width / 2;
    write(pen, "peak", x + (onLeft ? -9 : 9), y - 7, "brand", onLeft ? "right" : "left");
  }

  /** As thin rectangles, which are far quicker to paint than a line with thousands of corners. */
  drawLive(pen) {
    const { steps, offsets, pool } = this;
    pen.fillStyle = colour("ink");
    pool.live.forEach(([step, amount], n) => {
      const next = pool.live[n + 1]?.[0] ?? step;
      if (!steps.covers(step, next)) return;
      const [x, y, lastY] = [steps.pixel(step), offsets.pixel(amount), offsets.pixel(pool.live[n - 1]?.[1] ?? 0)];
      pen.fillRect(x - 0.5, Math.min(y, lastY) - 0.5, 1, Math.abs(y - lastY) + 1);
      pen.fillRect(x, y - 0.5, steps.pixel(next) - x, 1);
    });
  }

  drawChoice(pen, kernel, top, bottom) {
    const x = this.steps.pixel(kernel.step);
    pen.fillStyle = `${colour("chosen")}30`;
    pen.fillRect(x, top, Math.max(this.steps.pixel(kernel.step + 1) - x, 2), bottom - top);
    for (const [buffers, shade] of [[kernel.reads, "read"], [kernel.writes, "chosen"]]) {
      Object.assign(pen, { fillStyle: colour(shade), strokeStyle: colour("card"), lineWidth: 2 });
      for (const box of buffers.filter((one) => one.pool === this.pool).flatMap((one) => this.rectangles(one, 6))) {
        pen.strokeRect(...box);
        pen.fillRect(...box);
      }
    }
  }

  drawBuffer(pen, buffer, shade) {
    pen.fillStyle = colour(shade);
    for (const [left, top, width, height] of this.rectangles(buffer, 1)) {
      const [across, down] = [width > 4 ? 1 : 0, height > 4 ? 1 : 0];
      pen.fillRect(left, top + down, width - across, height - down);
    }
  }
}
