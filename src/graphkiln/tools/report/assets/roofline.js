// Each kernel's rate against its arithmetic for each byte moved, under this machine's limits.

class RooflineView extends Surface {
  constructor() {
    super("#roofline");
    const plotted = kernels.filter((kernel) => kernel.gflops > 0 && kernel.gigabytes > 0).sort((a, b) => b.ms - a.ms);
    this.dots = plotted.map((kernel) => ({
      kernel,
      intensity: kernel.gflops / kernel.gigabytes,
      radius: 2.5 + 6.5 * Math.sqrt(kernel.ms / plotted[0].ms) * Math.min(1, 12 / Math.sqrt(plotted.length)),
    }));
    if (!profile) {
      this.explain(`There is no profile. ${data.noProfile}`);
      return;
    }
    this.peaks = profile.peaks.filter(([, peak]) => peak !== null);
    // Limits that could not be measured are not drawn, and the axes then suit the dots alone.
    this.peak = most(this.peaks, ([, peak]) => peak) || most(this.dots, (dot) => dot.kernel.gflops, 1);
    const ridge = profile.bandwidth ? this.peak / profile.bandwidth : 8;
    const decades = (of, low, high) =>
      [least(this.dots, of, low) / 1.6, most(this.dots, of, high) * 1.8].map(Math.log10);
    this.across = decades((dot) => dot.intensity, ridge / 8, ridge * 4);
    this.up = decades((dot) => dot.kernel.gflops, this.peak / 10, 1.2 * this.peak);
    this.onChoice();
  }

  onChoice() {
    if (!profile) return;
    const { chosen } = state;
    const absent = chosen && !this.dots.some((dot) => dot.kernel === chosen);
    const why = chosen?.ms === undefined ? "did not run" : "does no arithmetic";
    const usual = "GFLOP/s against FLOP a byte; larger dots take longer";
    fill(this.caption, absent ? `kernel ${chosen.step} ${why}, so it has no dot` : usual);
    this.redraw();
  }

  hit(x, y) {
    const distance = (dot) => Math.hypot(dot.x - x, dot.y - y);
    const [dot] = this.dots.filter((one) => distance(one) < one.radius + 4).sort((a, b) => distance(a) - distance(b));
    if (!dot) return null;
    const rates = `${digits(dot.kernel.gflops)} GFLOP/s at ${digits(dot.intensity)} FLOP a byte`;
    return { kernel: dot.kernel, lines: [...describe(dot.kernel), rates] };
  }

  draw(pen) {
    const [left, right, top, bottom] = [64, this.width - 14, 8, this.height - 26];
    const scale = ([low, high], from, to) => (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
    const [x, y] = [scale(this.across, left, right), scale(this.up, bottom, top)];
    for (const value of logTicks(this.across)) {
      stroke(pen, [[x(value), top], [x(value), bottom]], "line");
      write(pen, digits(value), x(value), bottom + 12, "soft", "center");
    }
    for (const value of logTicks(this.up)) {
      stroke(pen, [[left, y(value)], [right, y(value)]], "line");
      write(pen, digits(value), left - 7, y(value), "soft", "right");
    }
    stroke(pen, [[left, top], [left, bottom], [right, bottom]], "wire");
    clip(pen, left, 0, right, bottom);

    const [{ peaks }, bandwidth] = [this, profile.bandwidth ?? Infinity];
    const start = Math.max(10 ** this.across[0], 10 ** this.up[0] / bandwidth);
    const slope = [start, this.peak / bandwidth].map((intensity) => [x(intensity), y(intensity * bandwidth)]);
    if (profile.bandwidth) stroke(pen, slope, "ink", 1.5);
    for (const [, peak] of peaks) {
      stroke(pen, [Math.max(x(peak / bandwidth), left), right].map((end) => [end, y(peak)]), "ink", 1.5);
    }

    for (const dot of this.dots) {
      Object.assign(dot, { x: x(dot.intensity), y: y(dot.kernel.gflops) });
      pen.globalAlpha = matches(dot.kernel) ? 0.65 : FADED / 2;
      this.drawDot(pen, dot, dot.radius, dot.kernel.family);
    }
    pen.globalAlpha = 1;
    for (const [type, peak] of peaks) {
      write(pen, `${type} peak, ${digits(peak)} GFLOP/s`, right - 2, y(peak) - 9, "ink", "right");
    }
    if (profile.bandwidth) this.labelSlope(pen, slope, `main memory, ${digits(bandwidth)} GB/s`);
    const chosen = this.dots.find((dot) => dot.kernel === state.chosen);
    if (chosen) {
      const radius = Math.max(chosen.radius, 5);
      const rings = [[3.5, "ink"], [2, "card"], [0, "chosen"]];
      for (const [more, shade] of rings) this.drawDot(pen, chosen, radius + more, shade);
    }
  }

  labelSlope(pen, [[x1, y1], [x2, y2]], words) {
    pen.save();
    pen.translate(x1, y1);
    pen.rotate(Math.atan2(y2 - y1, x2 - x1));
    write(pen, words, 24, -9, "ink");
    pen.restore();
  }

  drawDot(pen, dot, radius, shade) {
    pen.beginPath();
    pen.arc(dot.x, dot.y, radius, 0, 2 * Math.PI);
    pen.fillStyle = colour(shade);
    pen.fill();
  }
}

function logTicks([low, high]) {
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power++) {
    for (const factor of high - low < 3 ? [1, 3] : [1]) ticks.push(factor * 10 ** power);
  }
  return ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
}
