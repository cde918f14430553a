"use strict";
// Whatever comes from the graph enters the page as a text node, and is never parsed as markup.

const byId = (id) => document.getElementById(id);
const graph = JSON.parse(byId("data").textContent);
const nodes = new Map(graph.nodes.map((node) => [node.id, node]));
const groups = new Map(graph.groups.map((group) => [group.id, group]));
const canvas = byId("canvas");
const svg = canvas.querySelector("svg");

// Pan and zoom. The view is the point of the drawing at the canvas's centre, and pixels per point.

const READABLE_SCALE = 1.3;
const LARGEST_SCALE = 8;
const whole = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
const view = { x: 0, y: 0, scale: 1 };

const fittingScale = () =>
  Math.min(canvas.clientWidth / whole.width, canvas.clientHeight / whole.height, READABLE_SCALE);

function show(changes) {
  Object.assign(view, changes);
  const width = canvas.clientWidth / view.scale;
  const height = canvas.clientHeight / view.scale;
  svg.setAttribute("viewBox", `${view.x - width / 2} ${view.y - height / 2} ${width} ${height}`);
}

function fit() {
  show({ x: whole.width / 2, y: whole.height / 2, scale: fittingScale() });
}

function pan(right, down) {
  show({ x: view.x - right / view.scale, y: view.y - down / view.scale });
}

function offsetFromCentre(clientX, clientY) {
  const frame = canvas.getBoundingClientRect();
  return [clientX - frame.left - frame.width / 2, clientY - frame.top - frame.height / 2];
}

// What lies at this offset from the centre stays where it is.
function zoom(factor, [right, down] = [0, 0]) {
  const scale = Math.min(Math.max(view.scale * factor, fittingScale() / 2), LARGEST_SCALE);
  const shift = 1 / view.scale - 1 / scale;
  show({ x: view.x + right * shift, y: view.y + down * shift, scale });
}

function centreOn(id) {
  // The outline, in the drawing's own units: from far out, text and screen sizes are too coarse to measure.
  const box = byId(id).querySelector("path, polygon").getBBox();
  const toDrawing = byId(id).parentNode.transform.baseVal.consolidate().matrix;
  const centre = new DOMPoint(box.x + box.width / 2, box.y + box.height / 2).matrixTransform(toDrawing);
  show({ x: centre.x, y: centre.y, scale: Math.max(view.scale, READABLE_SCALE) });
}

let drag = null;
canvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || !event.isPrimary) return;
  drag = { x: event.clientX, y: event.clientY, distance: 0, node: event.target.closest(".node") };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (!drag || !event.isPrimary) return;
  const [right, down] = [event.clientX - drag.x, event.clientY - drag.y];
  Object.assign(drag, { x: event.clientX, y: event.clientY, distance: drag.distance + Math.hypot(right, down) });
  pan(right, down);
});
canvas.addEventListener("pointerup", () => {
  if (drag && drag.distance < 4) select(drag.node?.id);
  drag = null;
});
canvas.addEventListener("pointercancel", () => (drag = null));
canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
    zoom(Math.exp(-pixels / 400), offsetFromCentre(event.clientX, event.clientY));
  },
  { passive: false },
);

// Details.

const details = byId("details");
const help = [...details.children];

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function section(heading, rows) {
  if (!rows.length) return [];
  const table = element("table");
  for (const [name, ...value] of rows) table.append(element("tr", element("th", name), element("td", ...value)));
  return [element("h3", heading), table];
}

function link(text, id) {
  const button = element("button", text);
  button.addEventListener("click", () => goTo(id));
  return button;
}

function groupLabels(node) {
  const labels = [];
  for (let group = groups.get(node.group); group; group = groups.get(group.parent)) labels.unshift(group.label);
  return labels;
}

const format = (value) => (Array.isArray(value) ? `[${value.map(format).join(", ")}]` : String(value));
const typeOf = (port) =>
  [port.dtype + format(port.shape), port.layout, port.kind].filter((part) => !["any", "dense"].includes(part)).join(" ");

function describe(node) {
  const incoming = graph.edges.filter((edge) => edge.target === node.id);
  const outgoing = graph.edges.filter((edge) => edge.source === node.id);
  const input = (port) => {
    const edge = incoming.find((each) => each.slot === port.slot && each.variable === port.name);
    return [port.slot, edge ? link(port.name, edge.source) : port.name, `\n${typeOf(port)}`];
  };
  const about = { place: node.place, inside: groupLabels(node).join("\n"), ...node.facts };
  const warning = element("p", node.warning);
  warning.className = "warning";
  return [
    element("h2", node.title),
    ...(node.warning ? [warning] : []),
    ...section("About", [["kind", node.kind], ...Object.entries(about).filter(([, value]) => value)]),
    ...section("Inputs", node.inputs.map(input)),
    ...section("Outputs", node.outputs.map((port) => [port.name, typeOf(port)])),
    ...section("Attributes", Object.entries(node.attributes).map(([name, value]) => [name, format(value)])),
    ...section("Read by", outgoing.map((edge) => [edge.slot, link(nodes.get(edge.target).title, edge.target)])),
    ...section("Source", node.source ? [["at", `${node.source.file}:${node.source.line}`], ["code", node.source.text]] : []),
  ];
}

function select(id) {
  for (const each of svg.querySelectorAll(".selected")) each.classList.remove("selected");
  details.replaceChildren(...(id ? describe(nodes.get(id)) : help));
  if (!id) return;
  byId(id).classList.add("selected");
  graph.edges.forEach((edge, number) => {
    // A long edge of a large graph is not drawn.
    if (edge.source === id || edge.target === id) byId(`e${number}`)?.classList.add("selected");
  });
}

function goTo(id) {
  showText(false);
  select(id);
  centreOn(id);
}

function showText(isShown) {
  byId("text").hidden = !isShown;
  canvas.hidden = isShown;
  byId("show-text").setAttribute("aria-pressed", isShown);
}

// Search.

const search = byId("search");
const searchable = graph.nodes.map((node) => {
  const outputs = node.outputs.flatMap((port) => [port.name, typeOf(port)]);
  const line = node.source && `${node.source.file.split(/[\\/]/).pop()}:${node.source.line}`;
  const scopes = node.facts["name scope"];
  return [node.id, [node.title, node.kind, node.place, node.warning, scopes, line, ...outputs].join("\n").toLowerCase()];
});
let matches = [];
let current = -1;

function find() {
  const wanted = search.value.trim().toLowerCase();
  for (const id of matches) byId(id).classList.remove("match");
  matches = wanted ? searchable.filter(([, text]) => text.includes(wanted)).map(([id]) => id) : [];
  for (const id of matches) byId(id).classList.add("match");
  svg.classList.toggle("searching", Boolean(wanted));
  current = -1;
  byId("count").value = wanted ? `${matches.length} found` : "";
}

function nextMatch(isBackwards) {
  if (!matches.length) return;
  current = isBackwards ? (current > 0 ? current : matches.length) - 1 : (current + 1) % matches.length;
  byId("count").value = `${current + 1} of ${matches.length}`;
  goTo(matches[current]);
}

// Controls.

const keys = {
  "/": () => search.select(),
  "+": () => zoom(1.4),
  "=": () => zoom(1.4),
  "-": () => zoom(1 / 1.4),
  0: fit,
  ArrowLeft: () => pan(80, 0),
  ArrowRight: () => pan(-80, 0),
  ArrowUp: () => pan(0, 80),
  ArrowDown: () => pan(0, -80),
  Escape: () => select(),
};
document.addEventListener("keydown", (event) => {
  if (event.target === search) {
    if (event.key === "Enter") nextMatch(event.shiftKey);
  } else if (keys[event.key] && !canvas.hidden && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    keys[event.key]();
  }
});
search.addEventListener("input", find);
for (const [id, action] of [["zoom-in", keys["+"]], ["zoom-out", keys["-"]], ["fit", fit]]) {
  byId(id).addEventListener("click", () => {
    showText(false);
    action();
  });
}
byId("show-text").addEventListener("click", () => showText(!canvas.hidden));
byId("text").textContent = graph.text;
new ResizeObserver(() => show({})).observe(canvas);

// A graph that is illegible when it fits opens at its first node instead.
fit();
if (view.scale < 0.3 && graph.nodes.length) {
  centreOn(graph.nodes[0].id);
  pan(0, -canvas.clientHeight / 3);
}
