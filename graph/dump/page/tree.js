// The graph as a tree of items. An item is a node, or a box that holds further items and can be opened.

// A box with more children than this is divided into parts, so no single layout is ever large.
const MOST_CHILDREN = 250;
const PART_SIZE = 100;
const LARGEST_CROWD = 8;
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

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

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

const groups = new Map(graph.groups.map((group) => [group.id, group]));

// Segments and kernels cut across layers. Each layer gets one box all the same: segments are left out, and
// a kernel is drawn inside each of the layers whose ops it fuses.
function groupsRound(item) {
  const chain = [];
  for (let group = groups.get(item.node.group); group; group = groups.get(group.parent)) {
    if (group.kind === "kernel") chain.push(group);
    else if (group.kind !== "segment") chain.unshift(group);
  }
  return chain;
}

// Files often list all their constants first and in no layer. Such an op is drawn beside its first reader.
function moveConstantsToReaders() {
  for (const item of nodes.values()) {
    const reader = item.outgoing[0]?.target;
    const isLoose = item.chain.every((group) => group.kind === "kernel");
    if (item.kind !== "op" || item.incoming.length || !reader || !isLoose) continue;
    if (reader.chain.some((group) => group.kind === "block" || group.kind === "role")) continue;
    const sharesKernel = (group) => group.kind !== "kernel" || item.chain.includes(group);
    Object.assign(item, { order: reader.order - 0.5, chain: reader.chain.filter(sharesKernel) });
  }
}

// Gives a box of their own to numerous feeds, to numerous fetches, and to numerous weights that blocks are passed.
function gatherCrowds() {
  const blockDepth = (item) => item.chain.filter((group) => group.kind === "block").length;
  const isPassed = (item) => item.outgoing.length && item.outgoing.every((edge) => blockDepth(edge.target) > blockDepth(item));
  const labelFor = (item) => ({ feed: "feeds", fetch: "fetches" })[item.kind] ?? (item.kind === "state" && isPassed(item) && "state");
  const candidates = [...nodes.values()].filter(labelFor);
  for (const crowd of groupBy(candidates, (item) => `${item.kind} ${item.node.group}`).values()) {
    const label = labelFor(crowd[0]);
    if (crowd.length > LARGEST_CROWD) for (const item of crowd) item.chain.push({ kind: "part", label });
  }
}

function fillBoxes() {
  for (const item of [...nodes.values()].sort((a, b) => a.order - b.order)) {
    let box = root;
    for (const group of item.chain) {
      const key = `${group.kind} ${group.label}`;
      // A kernel that went through another layer and came back would form a cycle, so it starts a new box.
      const comesBack = ({ source }) => source.incoming.length && source.chain.at(-1)?.label === group.label && source.parent !== box.named.get(key);
      if (!box.named.has(key) || (group.kind === "kernel" && item.incoming.some(comesBack))) {
        box.children.push(box.named.set(key, newBox(group.kind, group.label)).get(key));
      }
      box = box.named.get(key);
      box.milliseconds += group.own_milliseconds ?? 0;
      group.own_milliseconds = 0;
    }
    box.children.push(item);
    item.parent = box;
    item.path = joinPath(...item.chain.filter((group) => group.kind === "scope").map((group) => group.label));
    item.role = item.chain.find((group) => group.kind === "role")?.label ?? "";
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
  if (box.parent.parent && box.parent.children.length === 1) return true;
  const holdsLayers = box.children.some((child) => child.children && child.kind !== "kernel");
  return box.kind !== "role" && box.ops.length > DOMINANT_SHARE * root.ops.length && (isSmall || holdsLayers);
}

for (const item of nodes.values()) item.chain = groupsRound(item);
moveConstantsToReaders();
gatherCrowds();
fillBoxes();
simplified(root);
root.depth = 0;
complete(root, "", "");
assignEdges();
for (const box of boxes) box.isOpen = startsOpen(box);
