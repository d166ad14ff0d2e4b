// A layered drawing of an acyclic graph: give each box a layer, order the layers, then straighten the wires.

const LAYER_GAP = 44, BOX_GAP = 22, WIRE_GAP = 12;
// Wires that cross more layers than this in all would hide the graph, so those that go far without a stop are left out.
const MOST_CROSSED = 2000, REACH = 20;

/**
 * `boxes` have a width and a height, and come in an order that every link follows. Each gets `x` (its middle) and `y`.
 * A box with a `side` is a point on the top or bottom border, which a `framed` drawing has.
 * `links` have `from`, `to`, `fromShift` and `toShift`. Those with the same `trunk` share their way as far as they can.
 * Each gets its last `wire`, unless it goes too far. A wire has `points`, and the wire that is `previous` to it.
 */
function arrange(boxes, links, framed) {
  const layers = assignLayers(boxes, links, framed);
  const hops = addWaypoints(layers, links);
  order(layers);
  straighten(layers);

  const all = layers.flat();
  const left = least(all, (box) => box.x - box.width / 2);
  let y = 0;
  for (const layer of layers) {
    const height = most(layer, (box) => box.height);
    for (const box of layer) Object.assign(box, { x: box.x - left, y, floor: y + height });
    y += height + LAYER_GAP;
  }
  for (const hop of hops) {
    const { from, to } = hop;
    const [start, end] = [from.x + hop.fromShift, to.x + hop.toShift];
    hop.points = [[start, from.waypoint ? from.floor : from.y + from.height], [start, from.floor], [end, to.y]];
    if (to.waypoint) hop.points.push([end, to.floor]);
  }
  return { width: most(all, (box) => box.x + box.width / 2), height: Math.max(y - LAYER_GAP, 0), wires: hops };
}

function assignLayers(boxes, links, framed) {
  for (const box of boxes) Object.assign(box, { ins: [], outs: [], above: [], below: [], layer: 0, x: 0 });
  for (const link of links) {
    link.from.outs.push(link);
    link.to.ins.push(link);
  }
  const inner = boxes.filter((box) => !box.side);
  for (const box of inner) box.layer = most(box.ins, (link) => link.from.layer + 1, Number(framed));
  const last = most(inner, (box) => box.layer) + Number(framed);
  for (const box of boxes) if (box.side === "bottom") box.layer = last;
  // Down to its first reader, where that makes the wires no longer in all.
  for (const box of inner.reverse()) {
    if (box.outs.length && box.ins.length <= box.outs.length) box.layer = least(box.outs, (link) => link.to.layer) - 1;
  }
  const layers = Array.from({ length: last + 1 }, () => []);
  for (const box of boxes) layers[box.layer].push(box);
  return layers;
}

/** Cut the links into hops between neighbouring layers. */
function addWaypoints(layers, links) {
  const trunks = new Map(), hops = [];
  for (const link of links) entry(trunks, link.trunk, () => []).push(link);
  const crossed = sum([...trunks.values()], (trunk) => most(trunk, (link) => link.to.layer - link.from.layer - 1));
  const reach = crossed > MOST_CROSSED ? REACH : Infinity;
  for (const trunk of trunks.values()) {
    let { from, fromShift } = trunk[0], previous = null;
    const hop = (to, toShift) => {
      hops.push({ from, to, fromShift, toShift, previous });
      from.below.push({ box: to, shift: toShift - fromShift });
      to.above.push({ box: from, shift: fromShift - toShift });
      return hops.at(-1);
    };
    for (const link of trunk.sort((a, b) => a.to.layer - b.to.layer)) {
      if (link.to.layer - from.layer > reach) break;
      while (from.layer < link.to.layer - 1) {
        const waypoint = { waypoint: true, width: 0, height: 0, x: 0, layer: from.layer + 1, above: [], below: [] };
        layers[waypoint.layer].push(waypoint);
        previous = hop(waypoint, 0);
        [from, fromShift] = [waypoint, 0];
      }
      link.wire = hop(link.to, link.toShift);
    }
  }
  return hops;
}

/** Visit the layers downwards and upwards in turn, with the side that has just been visited. */
function sweep(layers, passes, visit) {
  for (let pass = 0; pass < passes; pass++) {
    for (const layer of pass % 2 ? [...layers].reverse() : layers) visit(layer, pass % 2 ? "below" : "above", pass);
  }
}

/** Few crossings: sort each layer by the mean place of each box's neighbours. */
function order(layers) {
  const number = (layer) => layer.forEach((box, n) => (box.place = (n + 0.5) / layer.length));
  layers.forEach(number);
  sweep(layers, 5, (layer, side) => {
    for (const box of layer) {
      const near = box[side];
      box.wish = near.length ? sum(near, (other) => other.box.place + other.shift * 1e-6) / near.length : box.place;
    }
    number(layer.sort((a, b) => a.wish - b.wish));
  });
}

/** Boxes line up with boxes and waypoints with waypoints, so that both the spine and what bypasses it are straight. */
function straighten(layers) {
  sweep(layers, 7, (layer, side, pass) => {
    for (const box of layer) {
      const alike = box[side].filter((other) => other.box.waypoint === box.waypoint);
      const near = alike.length || (box.waypoint && pass > 0) ? alike : box[side];
      box.wish = near.length ? sum(near, (other) => other.box.x + other.shift) / near.length : box.x;
      box.weight = box.waypoint ? 1e-4 : alike.length ? 1 : 1e-2;
    }
    spread(layer);
  });
}

/** The places nearest to the wishes, by least squares, that keep the order and the gaps: pool adjacent violators. */
function spread(layer) {
  const runs = [];
  let packed = 0;
  layer.forEach((box, n) => {
    const left = layer[n - 1];
    if (left) packed += (left.width + box.width) / 2 + (left.width || box.width ? BOX_GAP : WIRE_GAP);
    box.x = packed;
    const run = { first: n, weight: box.weight, moment: box.weight * (box.wish - packed) };
    while (runs.length && runs.at(-1).moment / runs.at(-1).weight > run.moment / run.weight) {
      const { first, weight, moment } = runs.pop();
      Object.assign(run, { first, weight: run.weight + weight, moment: run.moment + moment });
    }
    runs.push(run);
  });
  runs.forEach((run, r) => {
    for (let n = run.first; n < (runs[r + 1]?.first ?? layer.length); n++) layer[n].x += run.moment / run.weight;
  });
}
