// Arranges the children of one box in rows, by the layered method of drawing graphs. Nothing here depends on
// sizes or on which boxes are open, so it is done once for a box, when that is first opened.
//
// A vertex is a child, a port on the box's frame, or a bend where a lane crosses a row. A link stands for all
// the edges between two children, or between a port and a child.

// A link that would need a longer lane, or one more lane in a row, is "far": it is drawn only when selected.
// So is a long link from a layer to the gradients or the updates, since every layer has those.
const MOST_LANES = 6;
const LONGEST_LANE = 48;
const ORDERING_SWEEPS = 4;

const newVertex = (fields) => ({ inward: [], outward: [], above: [], below: [], row: 0, ...fields });

function linkVertices(box, vertexOf) {
  const links = [];
  const add = (from, to, linked) => links.push({ from, to, edges: linked, bends: [] });
  const holding = (item) => vertexOf.get(childHolding(box, item));
  for (const [from, leaving] of groupBy(box.edges, (edge) => holding(edge.source))) {
    for (const [to, linked] of groupBy(leaving, (edge) => holding(edge.target))) add(from, to, linked);
  }
  for (const port of box.entries?.values() ?? []) {
    for (const [to, linked] of groupBy(port.edges, (edge) => holding(edge.target))) add(port, to, linked);
  }
  for (const port of box.exits?.values() ?? []) {
    for (const [from, linked] of groupBy(port.edges, (edge) => holding(edge.source))) add(from, port, linked);
  }
  return links;
}

// Layers can form a cycle where their ops do not, as when one is called twice. The links that close a cycle
// are turned round. Returns the vertices in topological order.
function breakCycles(vertices, links) {
  const inner = links.filter((link) => link.from.item && link.to.item);
  const leaving = groupBy(inner, (link) => link.from);
  const waiting = new Map(vertices.map((vertex) => [vertex, 0]));
  for (const link of inner) waiting.set(link.to, waiting.get(link.to) + 1);
  const order = new Map();
  while (waiting.size) {
    const left = [...waiting.keys()];
    const next = left.find((vertex) => !waiting.get(vertex)) ?? left[0];
    waiting.delete(next);
    order.set(next, order.size);
    for (const { to } of leaving.get(next) ?? []) if (waiting.has(to)) waiting.set(to, waiting.get(to) - 1);
  }
  for (const link of inner) {
    if (order.get(link.from) > order.get(link.to)) Object.assign(link, { from: link.to, to: link.from, isBack: true });
    link.from.outward.push(link.to);
    link.to.inward.push(link.from);
  }
  return [...order.keys()];
}

// Row 0 is for the entries. Returns the row of the exits, which is the last.
function assignRows(order) {
  const capacity = Math.max(5, Math.ceil(Math.sqrt(order.length)));
  const counts = [];
  for (const vertex of order) {
    vertex.row = Math.max(0, ...vertex.inward.map((each) => each.row)) + 1;
    if (!vertex.inward.length && vertex.outward.length) continue;
    while (counts[vertex.row] >= capacity) vertex.row++;
    counts[vertex.row] = (counts[vertex.row] ?? 0) + 1;
  }
  // A vertex sinks to just above its first reader, unless that stretches more links than it shortens.
  for (const vertex of order.toReversed()) {
    if (vertex.outward.length >= Math.max(vertex.inward.length, 1)) {
      vertex.row = Math.min(...vertex.outward.map((each) => each.row)) - 1;
    }
  }
  const used = [...new Set(order.map((vertex) => vertex.row))].sort((a, b) => a - b);
  for (const vertex of order) vertex.row = used.indexOf(vertex.row) + 1;
  return used.length + 1;
}

// Every layer is tied to its gradients and its update. Such edges stop at the frames, and get no ports.
const edgesThroughPorts = (link) => (link.isBack ? [] : link.edges.filter((edge) => edge.source.role === edge.target.role));
const sourcesKey = (link) => [...new Set(edgesThroughPorts(link).map((edge) => edge.source.id))].sort().join();

// Gives each long link a bend in every row that it crosses. Links that carry the same tensors share a lane,
// and so do those that lead to one exit. Returns the lanes.
function routeLanes(links, rows) {
  const lanes = new Map();
  const crossings = rows.map(() => 0);
  const length = (link) => link.to.row - link.from.row;
  for (const link of links.toSorted((a, b) => length(a) - length(b))) {
    const isToExit = !link.to.item;
    const owner = isToExit ? link.to : link.from;
    const key = owner.item?.children ? `${owner.item.id} ${sourcesKey(link)}` : owner;
    if (!lanes.has(key)) lanes.set(key, new Map());
    const lane = lanes.get(key);
    const crossed = Array.from({ length: length(link) - 1 }, (_, step) => link.from.row + 1 + step);
    const added = crossed.filter((row) => !lane.has(row));
    const changesRole = link.edges.every((edge) => edge.source.role !== edge.target.role);
    link.isFar = (changesRole && crossed.length > 1) || added.length > LONGEST_LANE || added.some((row) => crossings[row] >= MOST_LANES);
    if (link.isFar) continue;
    for (const row of added) {
      rows[row].push(lane.set(row, newVertex({ row, isBend: true })).get(row));
      crossings[row]++;
    }
    link.bends = crossed.map((row) => lane.get(row));
    addPorts(link);
    [link.from, ...link.bends].forEach((upper, step) => {
      const lower = link.bends[step] ?? link.to;
      if (upper.below.some((each) => each.lower === lower)) return;
      const segment = { upper, lower, link };
      upper.below.push(segment);
      lower.above.push(segment);
    });
  }
  return [...lanes.values()].map((lane) => [...lane.values()].sort((a, b) => a.row - b.row));
}

// Where a link meets a child that is a box, it goes on inside through a port.
function addPorts(link) {
  const passing = edgesThroughPorts(link);
  if (!passing.length) return;
  const port = (ports, key) => {
    if (!ports.has(key)) ports.set(key, newVertex({ edges: [] }));
    for (const edge of passing) ports.get(key).edges.push(edge);
    return ports.get(key);
  };
  if (link.from.item?.children) link.exit = port((link.from.item.exits ??= new Map()), sourcesKey(link));
  if (link.to.item?.children) link.entry = port((link.to.item.entries ??= new Map()), link);
}

// Reduces crossings by sorting each row on the mean position of its neighbours, downwards and upwards in turn.
function orderRows(rows) {
  const number = (row) => row.forEach((vertex, index) => (vertex.position = (index + 0.5) / row.length));
  const sweep = (sequence, neighboursOf) => {
    for (const row of sequence) {
      for (const vertex of row) {
        const neighbours = neighboursOf(vertex);
        if (neighbours.length) vertex.position = neighbours.reduce((sum, each) => sum + each.position, 0) / neighbours.length;
      }
      number(row.sort((a, b) => a.position - b.position));
    }
  };
  rows.forEach(number);
  for (let count = 0; count < ORDERING_SWEEPS; count++) {
    sweep(rows, (vertex) => vertex.above.map((segment) => segment.upper));
    sweep(rows.toReversed(), (vertex) => vertex.below.map((segment) => segment.lower));
  }
}

// The box's parent must have been arranged, since that gives the box its ports.
function arrange(box) {
  const vertices = box.children.toSorted((a, b) => a.order - b.order).map((item) => newVertex({ item }));
  const links = linkVertices(box, new Map(vertices.map((vertex) => [vertex.item, vertex])));
  const last = assignRows(breakCycles(vertices, links));
  const rows = Array.from({ length: last + 1 }, () => []);
  for (const port of box.exits?.values() ?? []) port.row = last;
  for (const vertex of [...(box.entries?.values() ?? []), ...vertices, ...(box.exits?.values() ?? [])]) {
    rows[vertex.row].push(vertex);
  }
  const lanes = routeLanes(links, rows);
  orderRows(rows);
  return { rows, links, lanes };
}
