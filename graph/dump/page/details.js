// The side panel, which describes the selected item or, without one, the whole graph.

const MOST_ROWS = 12;
const details = byId("details");
const help = [...details.children];

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function button(text, action) {
  const made = element("button", text);
  made.addEventListener("click", action);
  return made;
}

const linkTo = (item, text = item.label) => button(text, () => goTo(item));

// A table with a row for each entry. A long one shows its first rows, and more on request.
function section(heading, entries, cellsOf = (entry) => entry, shownAtFirst = MOST_ROWS) {
  if (!entries.length) return [];
  const table = element("table");
  const more = button("", () => extend(10 * MOST_ROWS));
  function extend(count) {
    for (const entry of entries.slice(table.rows.length, table.rows.length + count)) {
      const [name, ...value] = cellsOf(entry);
      table.append(element("tr", element("th", name), element("td", ...value)));
    }
    more.textContent = `${entries.length - table.rows.length} more`;
    more.hidden = table.rows.length === entries.length;
  }
  extend(shownAtFirst);
  return [element("h3", heading), table, more];
}

const facts = (heading, named) =>
  section(heading, Object.entries(named).filter(([, value]) => value), undefined, Infinity);
const fullName = (item) => [item.role !== item.label && item.role, item.path, item.kind !== "scope" && item.label].filter(Boolean).join(" ");
const slowestFirst = (items) => items.filter((item) => item.milliseconds > 0).sort((a, b) => b.milliseconds - a.milliseconds);

function describeNode(item) {
  const { node } = item;
  const input = (port) => {
    const edge = item.incoming.find((each) => each.slot === port.slot && each.variable === port.name);
    return [port.slot, edge ? linkTo(edge.source, port.name) : port.name, `\n${typeOf(port)}`];
  };
  return [
    ...(node.warning ? [Object.assign(element("p", node.warning), { className: "warning" })] : []),
    ...facts("About", { kind: node.kind, time: item.milliseconds && timeOf(item), place: node.place, ...node.facts }),
    ...section("Inputs", node.inputs, input),
    ...section("Outputs", node.outputs, (port) => [port.name, typeOf(port)]),
    ...section("Sizes", sizesIn([...node.inputs, ...node.outputs])),
    ...section("Attributes", Object.entries(node.attributes), ([name, value]) => [name, format(value)], Infinity),
    ...section("Read by", item.outgoing, (edge) => [edge.slot, linkTo(edge.target, fullName(edge.target))]),
    ...facts("Source", node.source ? { at: `${node.source.file}:${node.source.line}`, code: node.source.text } : {}),
  ];
}

// What the short names in these tensors' shapes stand for, and then those in their definitions.
function sizesIn(ports) {
  const namesIn = (text) => (text.match(/\bn[0-9]+\b/g) ?? []).filter((name) => graph.sizes?.[name]);
  const found = new Set(namesIn(ports.flatMap((port) => port.shape).join(" ")));
  for (const name of found) namesIn(graph.sizes[name]).forEach((inner) => found.add(inner));
  return [...found].map((name) => [name, graph.sizes[name]]);
}

function describeBox(box) {
  const inside = nodesIn(box);
  const crossing = (side, end) => {
    const found = inside.flatMap((item) => item[side]).filter((edge) => !isWithin(edge[end], box));
    found.sort((a, b) => (a[end].role !== box.role) - (b[end].role !== box.role));
    return [...groupBy(found, (edge) => edge.variable).values()].map(([edge]) => edge);
  };
  const tensor = (end) => (edge) => {
    const port = edge.source.node.outputs.find((each) => each.name === edge.variable);
    return [edge.variable, linkTo(edge[end], fullName(edge[end])), port ? `\n${typeOf(port)}` : ""];
  };
  const ops = box.ops.filter((item) => item.kind === "op");
  const sameLayer = box.kind === "scope" ? boxes.filter((each) => each !== box && each.kind === "scope" && each.path === box.path) : [];
  const whole = box === root && graph.profile;
  return [
    ...facts("About", {
      holds: counted(box.ops.length, "op"),
      time: box.milliseconds && timeOf(box),
      profiled: whole && `${formatMilliseconds(whole.milliseconds)} in all`,
      "not in this graph": whole && whole.milliseconds > 1.001 * whole.shown_milliseconds && formatMilliseconds(whole.milliseconds - whole.shown_milliseconds),
      place: [...box.places].filter(Boolean).join(", "),
    }),
    ...section("Time by part", slowestFirst(box.children.filter((item) => item.children)), (item) => [timeOf(item), linkTo(item)], 6),
    ...section("Slowest ops", slowestFirst(box.ops), (item) => [timeOf(item), linkTo(item, fullName(item))], 6),
    ...section("Transforms and warnings", notableIn(box), ([name, items]) => [`${items.length} ×`, button(name, () => stepThrough(items))]),
    ...section("The same layer", sameLayer, (each) => [each.role || "forward", linkTo(each, each.path)]),
    ...section("Ops", byFrequency(ops, (item) => item.label), ([name, items]) => [`${items.length} ×`, button(name, () => stepThrough(items))], 6),
    ...section("Reads from", crossing("incoming", "source"), tensor("source"), 4),
    ...section("Read by", crossing("outgoing", "target"), tensor("target"), 4),
  ];
}

function describe(item) {
  details.scrollTop = 0;
  if (!item) return details.replaceChildren(...help, ...describeBox(root));
  const trail = element("nav", ...boxesRound(item).flatMap((box) => [linkTo(box), " › "]));
  details.replaceChildren(trail, element("h2", item.label), ...(item.node ? describeNode(item) : describeBox(item)));
}
