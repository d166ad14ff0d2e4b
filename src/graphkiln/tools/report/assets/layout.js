// The layout of a graph with blocks. Each block is arranged by itself, and is then one box of the level around it.

const BLOCK_PADDING = 34;

/**
 * Give each vertex `x` (its middle) and `y`, and each edge its last `wires`, one for each level that it crosses.
 * An edge that is carried or goes too far has none.
 */
function layOut({ vertices, edges, blocks: titles }) {
  const newLevel = (title) => ({ title, boxes: [], links: new Map(), ports: new Map() });
  const root = newLevel(), blocks = titles.map(newLevel), placed = new Set();
  for (const vertex of vertices) {
    vertex.path = [root, ...vertex.within.map((number) => blocks[number]), vertex];
    vertex.path.slice(1).forEach((box, depth) => {
      if (!placed.has(box)) vertex.path[depth].boxes.push(box);
      placed.add(box);
    });
  }
  for (const edge of edges) edge.links = edge.carried ? [] : route(vertices[edge.source], vertices[edge.target]);

  measureLevel(root, false);
  const wires = [];
  moveLevel(root, 0, 0, wires);
  for (const edge of edges) {
    const own = edge.links.map((link) => link.wire);
    edge.wires = own.every(Boolean) ? own : [];
  }
  return { size: { width: root.width || 1, height: root.height || 1 }, blocks, wires };
}

/** The links that lead out of the source's blocks, across the level that holds both ends, and into the target's. */
function route(source, target) {
  const shared = source.path.findIndex((box, depth) => box !== target.path[depth]) - 1;
  const links = [];
  const port = (level, side) =>
    entry(level.ports, source, () => {
      level.boxes.push({ side, width: 0, height: 0 });
      return level.boxes.at(-1);
    });
  const link = (level, from, to) => {
    const own = entry(level.links, source, () => new Map());
    links.push(entry(own, to, () => ({ from, to, trunk: source })));
  };
  for (let depth = source.path.length - 2; depth > shared; depth--) {
    link(source.path[depth], source.path[depth + 1], port(source.path[depth], "bottom"));
  }
  link(source.path[shared], source.path[shared + 1], target.path[shared + 1]);
  for (let depth = shared + 1; depth < target.path.length - 1; depth++) {
    link(target.path[depth], port(target.path[depth], "top"), target.path[depth + 1]);
  }
  return links;
}

function measureLevel(level, framed) {
  for (const box of level.boxes) if (box.boxes) measureLevel(box, true);
  const links = [...level.links.values()].flatMap((own) => [...own.values()]);
  const shift = (box, source) => (box.ports ? box.ports.get(source).x + BLOCK_PADDING - box.width / 2 : 0);
  for (const link of links) [link.fromShift, link.toShift] = [shift(link.from, link.trunk), shift(link.to, link.trunk)];
  Object.assign(level, arrange(level.boxes, links, framed));
  if (framed) level.width += 2 * BLOCK_PADDING;
}

/** Turn places within a level into places in the whole drawing. */
function moveLevel(level, left, top, wires) {
  for (const wire of level.wires) {
    wire.points = wire.points.map(([x, y]) => [x + left, y + top]);
    wires.push(wire);
  }
  for (const box of level.boxes) {
    box.x += left;
    box.y += top;
    if (box.boxes) moveLevel(box, box.x - box.width / 2 + BLOCK_PADDING, box.y, wires);
  }
}
