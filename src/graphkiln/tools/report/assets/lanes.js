// A lane for each stream, with its kernels against time.

class LanesView extends Surface {
  constructor() {
    super("#lanes");
    const launches = profile?.launches ?? inEqualSteps();
    this.bars = launches.map(([step, start, end]) => ({ kernel: kernels[step], start, end }));
    this.time = new Axis(most(this.bars, (bar) => bar.end), profile ? 200 : 4);
    this.card.style.setProperty("--lanes", data.streams);
    const cut = profile?.launchCount > launches.length ? `the first ${whole(launches.length)} launches of ` : "";
    fill(this.caption, profile ? `${cut}the fastest run, less the pauses between kernels` : "in order, not to scale");
  }

  pan(dx) { this.time.pan(dx); }
  zoom(factor, x) { this.time.zoom(factor, x); }
  fit() { this.time.fit(); }

  reveal(kernel) {
    const own = this.bars.filter((bar) => bar.kernel === kernel);
    if (own.length && !own.some((bar) => this.time.covers(bar.start, bar.end))) this.time.reveal(own[0].start);
  }

  hit(x, y) {
    const [lane, at] = [Math.floor(y / this.pitch), this.time.value(x)];
    const slack = this.time.value(x + 2) - at;
    const own = this.bars.filter((bar) => bar.kernel.stream === lane);
    const near = (by) => own.find((bar) => bar.start - by <= at && at <= bar.end + by);
    const bar = x >= this.time.from && (near(0) ?? near(slack));
    return bar ? { kernel: bar.kernel, lines: describe(bar.kernel) } : null;
  }

  draw(pen) {
    const { time } = this;
    const [left, right, bottom] = [64, this.width - 14, this.height - 26];
    time.place(left, right);
    this.pitch = bottom / data.streams;
    for (let lane = 0; lane < data.streams; lane++) {
      pen.fillStyle = colour("page");
      pen.fillRect(left, lane * this.pitch + 2, right - left, this.pitch - 4);
      if (this.pitch > 11) write(pen, `stream ${lane}`, left - 7, (lane + 0.5) * this.pitch, "soft", "right");
    }
    for (const tick of profile ? time.ticks(64) : []) {
      const x = time.pixel(tick);
      stroke(pen, [[x, bottom], [x, bottom + 4]], "wire");
      write(pen, tick ? moment(tick) : "0", x, bottom + 13, "soft", x > right - 16 ? "right" : "center");
    }
    clip(pen, left, 0, right + 4, bottom);
    const shown = this.bars.filter((bar) => time.covers(bar.start, bar.end));
    // Of the bars that lie within one pixel, the first stands for all.
    const reached = [];
    for (const bar of shown) {
      const { stream, family } = bar.kernel;
      if (time.pixel(bar.end) <= reached[stream] && !state.matches?.has(bar.kernel)) continue;
      reached[stream] = Math.max(time.pixel(bar.end), time.pixel(bar.start) + 1);
      pen.globalAlpha = !matches(bar.kernel) ? FADED : state.chosen ? 0.5 : 0.7;
      this.drawBar(pen, bar, family, 1);
    }
    pen.globalAlpha = 1;
    for (const bar of shown) if (bar.kernel === state.chosen) this.drawBar(pen, bar, "chosen", 3);
  }

  drawBar(pen, { kernel, start, end }, shade, thinnest) {
    const left = Math.max(this.time.pixel(start), this.time.from);
    const [width, top] = [this.time.pixel(end) - left, kernel.stream * this.pitch];
    pen.fillStyle = colour(shade);
    pen.fillRect(left, top + 2, Math.max(width > 3 ? width - 1 : width, thinnest), this.pitch - 4);
    if (width > 64 && this.pitch > 16) {
      pen.globalAlpha = matches(kernel) ? 1 : FADED;
      write(pen, fitted(pen, nameOf(kernel), width - 10), left + 5, top + this.pitch / 2, "ink");
    }
  }
}

/** With all the digits that tell close ticks apart. */
function moment(ns) {
  return ns >= 1e6 ? `${ns / 1e6} ms` : `${ns / 1e3} µs`;
}

/** Launches as if each kernel took as long as any other, and began as soon as its stream and its operands allowed. */
function inEqualSteps() {
  const ends = [], streams = new Array(data.streams).fill(0);
  return kernels.map(({ step, stream, before }) => {
    const start = most([...before], (other) => ends[other.step] ?? 0, streams[stream]);
    ends[step] = streams[stream] = start + 1;
    return [step, start, start + 1];
  });
}
