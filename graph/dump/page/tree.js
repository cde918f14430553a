// The graph as a tree of items. An item is a node, or a box that holds further items and can be opened.

// A box with more children than this is divided into parts, so no single layout is ever large.
const MOST_CHILDREN = 250;
const PART_SIZE = 100;
// More feeds than this share a box, and so do more fetches.
const MOST_LOOSE_FEEDS = 8;
const MOST_LOOSE_OPS = 8;
// A box that has more than this share of all ops hides the whole model, so it starts open.
const DOMINANT_SHARE = 0.75;
const MOST_OPS_SHOWN_AT_FIRST = 30;

const graph = JSON.parse(document.getElementById("data").textContent);
const newBox = (kind, label) => ({ kind, label, children: [], named: new Map(), edges: [], milliseconds: 0 });
const nodes = new Map(
  graph.nodes.map((node, order) => [
    node.id,
    { id: node.id, kind: node.kind, label: node.title, node, order, milliseconds: node.milliseconds ?? 0, incoming: [], outgoing: [] },
  ]),
);
const edges = graph.edges.map((each) => {
  const edge = { ...each, source: nodes.get(each.source), target: nodes.get(each.target) };
  edge.source.outgoing.push(edge);
  edge.target.incoming.push(edge);
  return edge;
});
const boxes = [];
const root = newBox("root", graph.title);

const isOp = (item) => item.kind === "op" || item.kind === "transform";
const joinPath = (...names) => names.filter(Boolean).join(".");

// From the outermost box to the innermost, without the root.
function boxesRound(item) {
  const round = [];
  for (let box = item.parent; box?.parent; box = box.parent) round.unshift(box);
  return round;
}

// The child of `box` that is or holds `item`, if there is one.
function childHolding(box, item) {
  while (item && item.parent !== box) item = item.parent;
  return item;
}

const isWithin = (item, outer) => item === outer || Boolean(outer.children && childHolding(outer, item));
const nodesIn = (item) => (item.node ? [item] : item.children.flatMap(nodesIn));

// Segments and kernels cut across layers. Each layer gets one box all the same: segments are left out, and
// a kernel is drawn inside each of the layers whose ops it fuses.
function fillBoxes() {
  const groups = new Map(graph.groups.map((group) => [group.id, group]));
  const crowded = ["feed", "fetch"].filter((kind) => graph.nodes.filter((node) => node.kind === kind).length > MOST_LOOSE_FEEDS);
  for (const item of nodes.values()) {
    const chain = [];
    for (let group = groups.get(item.node.group); group; group = groups.get(group.parent)) {
      if (group.kind === "kernel") chain.push(group);
      else if (group.kind !== "segment") chain.unshift(group);
    }
    if (crowded.includes(item.kind)) chain.unshift({ kind: "part", label: item.kind === "feed" ? "feeds" : "fetches" });
    let box = root;
    for (const group of chain) {
      const { kind, label } = group;
      const key = `${kind} ${label}`;
      if (!box.named.has(key)) box.children.push(box.named.set(key, newBox(kind, label)).get(key));
      box = box.named.get(key);
      box.milliseconds += group.own_milliseconds ?? 0;
      group.own_milliseconds = 0;
    }
    box.children.push(item);
    item.path = joinPath(...chain.filter((group) => group.kind === "scope").map((group) => group.label));
    item.role = chain.find((group) => group.kind === "role")?.label ?? "";
  }
}

// A view needs no kernel. One that lies between two ops of a kernel is drawn inside it, or they would form a cycle.
function withViewsInKernels(children) {
  const kernelOf = new Map(children.flatMap((box) => (box.kind === "kernel" ? box.children.map((item) => [item, box]) : [])));
  return children.filter((item) => {
    const kernel = item.kind === "op" && !item.node.facts.kernel && kernelOf.get(item.incoming[0]?.source);
    if (!kernel || !item.outgoing.some((edge) => kernelOf.get(edge.target) === kernel)) return true;
    kernel.children.push(item);
    return false;
  });
}

// Returns what stands for the item in its parent, leaving out boxes that would cost a click and hide nothing.
function simplified(item) {
  if (item.node) return [item];
  const children = (item.children = withViewsInKernels(item.children.flatMap(simplified)));
  if (item.kind === "kernel" && children.length === 1) return children;
  if (item.kind !== "scope") return [item];
  // An activation layer that is called in several places would tie them into a cycle.
  const standsAlone = (child) => child.kind === "op" && !child.incoming.some((edge) => children.includes(edge.source));
  if (children.length <= 4 && !item.milliseconds && children.every(standsAlone)) {
    for (const child of children) child.caption = joinPath(item.label, child.caption);
    return children;
  }
  if (children.length > 1 || children[0].kind !== "scope") return [item];
  children[0].milliseconds += item.milliseconds;
  children[0].label = joinPath(item.label, children[0].label);
  return children;
}

// A part is named by its first and last layers or, without any, by its first and last ops.
function newPart(children, nameOf) {
  const layers = children.filter((child) => child.kind === "scope").map((child) => child.label);
  const names = layers.length > 1 ? layers : children.flatMap(nodesIn).filter(isOp).map(nameOf);
  return { ...newBox("part", `${names[0] ?? children[0].label} … ${names.at(-1) ?? children.at(-1).label}`), children };
}

// Where layers hold most of a box's ops, a long run of ops between them becomes a part.
function foldLooseOps(box) {
  const isLoose = (child) => (child.node ? !["feed", "fetch"].includes(child.kind) : child.kind === "kernel");
  const countOps = (items) => items.flatMap(nodesIn).filter(isOp).length;
  const layers = box.children.filter((child) => child.kind === "scope");
  if (box.kind === "part" || !layers.length || 2 * countOps(box.children.filter(isLoose)) > countOps(layers)) return;
  const runs = [[]];
  for (const child of box.children) {
    if (isLoose(child) || child.node) runs.at(-1).push(child);
    else runs.push([child], []);
  }
  box.children = runs.flatMap((run) => {
    const loose = run.filter(isLoose);
    return countOps(loose) > MOST_LOOSE_OPS ? [...run.filter((child) => !isLoose(child)), newPart(loose, (op) => op.label)] : run;
  });
}

// The parts are runs of children in running order. Feeds, fetches and roles stay outside if they are few.
function divide(box) {
  while (box.children.length > MOST_CHILDREN) {
    const landmarks = box.children.filter((child) => ["feed", "fetch", "role"].includes(child.kind));
    const kept = landmarks.length > PART_SIZE ? [] : landmarks;
    const runs = [[]];
    for (const child of box.children.filter((each) => !kept.includes(each))) {
      const run = runs.at(-1);
      // A weight comes just before its reader, and is not parted from it.
      const isFull = run.length >= (["state", "constant"].includes(run.at(-1)?.kind) ? 2 * PART_SIZE : PART_SIZE);
      isFull ? runs.push([child]) : run.push(child);
    }
    box.children = [...kept, ...runs.map((run) => newPart(run, (op) => op.node.outputs[0]?.name ?? op.label))];
  }
}

// Links the box's children to it, and sums up what it holds.
function complete(box, path, role) {
  Object.assign(box, { id: `b${boxes.length}`, path, role });
  boxes.push(box);
  // An index alone says little, so it is shown with the name of its list.
  if (box.kind === "scope" && /^\d+(\.|$)/.test(box.label)) {
    box.label = joinPath(path.slice(0, -box.label.length - 1).split(".").at(-1), box.label);
  }
  foldLooseOps(box);
  divide(box);
  for (const child of box.children) {
    Object.assign(child, { parent: box, depth: box.depth + 1 });
    if (child.children) complete(child, joinPath(path, child.kind === "scope" && child.label), child.kind === "role" ? child.label : role);
  }
  const inside = nodesIn(box);
  box.ops = inside.filter(isOp).sort((a, b) => a.order - b.order);
  box.order = (box.ops[box.ops.length >> 1] ?? inside[0])?.order;
  box.notable = inside.filter((item) => item.kind === "transform" || item.node.warning);
  box.places = new Set(box.ops.map((item) => item.node.place));
  box.milliseconds = box.children.reduce((sum, child) => sum + child.milliseconds, box.milliseconds);
}

// Each edge belongs to the innermost box that holds both of its ends.
function assignEdges() {
  for (const edge of edges) {
    let [a, b] = [edge.source.parent, edge.target.parent];
    while (a !== b) a.depth > b.depth ? (a = a.parent) : (b = b.parent);
    a.edges.push(edge);
  }
}

function startsOpen(box) {
  const isSmall = box.ops.length <= MOST_OPS_SHOWN_AT_FIRST;
  if (box === root || box.kind === "kernel" || (box.kind === "block" && isSmall)) return true;
  const holdsLayers = box.children.some((child) => child.children && child.kind !== "kernel");
  return box.kind !== "role" && box.ops.length > DOMINANT_SHARE * root.ops.length && (isSmall || holdsLayers);
}

fillBoxes();
simplified(root);
root.depth = 0;
complete(root, "", "");
assignEdges();
for (const box of boxes) box.isOpen = startsOpen(box);
