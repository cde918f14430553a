// What a node or a closed box says, and the room that it takes.

const LONGEST_LINE = 44;
const LINE_HEIGHT = 15;
const CHIP_HEIGHT = 19;
const MOST_CHIPS = 3;
// These agree with the style sheet.
const FONTS = { title: "bold 13px system-ui, sans-serif", other: "11px system-ui, sans-serif" };

const format = (value) => (Array.isArray(value) ? `[${value.map(format).join(", ")}]` : String(value));
const typeOf = (port) =>
  [port.dtype + format(port.shape), port.layout, port.kind].filter((part) => !["any", "dense"].includes(part)).join(" ");
// A drawing leaves the usual layout, and sizes that are long formulas, to the side panel.
const briefTypeOf = (port) =>
  typeOf({ ...port, shape: port.shape.map((size) => (size.length > 20 ? "?" : size)), layout: port.layout === "NCHW" ? "any" : port.layout });
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatMilliseconds = (time) => `${time >= 100 ? time.toFixed(0) : Number(time.toPrecision(3))} ms`;
const timeOf = (item) =>
  `${formatMilliseconds(item.milliseconds)} · ${((100 * item.milliseconds) / graph.profile.milliseconds).toFixed(1)}%`;

// Names that are generated from a path differ at their ends, so the middle is what goes.
function shortened(text) {
  const half = LONGEST_LINE / 2;
  return text.length <= LONGEST_LINE ? text : `${text.slice(0, half - 1)}…${text.slice(-half)}`;
}

const ruler = document.createElement("canvas").getContext("2d");
function widthOf(text, style) {
  ruler.font = FONTS[style] ?? FONTS.other;
  return ruler.measureText(text).width;
}

// The items of each name, with the most frequent name first.
const byFrequency = (items, nameOf) => [...groupBy(items, nameOf)].sort((a, b) => b[1].length - a[1].length);
const notableIn = (box) => byFrequency(box.notable, (item) => item.node.warning ?? item.label);

// A closed box shows its transforms and warnings as chips.
function chipsOf(box) {
  const kinds = notableIn(box);
  const chips = kinds.map(([name, items]) => ({ text: shortened(name) + (items.length > 1 ? ` ×${items.length}` : ""), items }));
  if (chips.length <= MOST_CHIPS + 1) return chips;
  const items = chips.slice(MOST_CHIPS).flatMap((chip) => chip.items);
  return [...chips.slice(0, MOST_CHIPS), { text: `and ${items.length} more`, items }];
}

function boxLines(box) {
  if (!box.ops.length) return [counted(nodesIn(box).length, "tensor")];
  const types = [...new Set(box.ops.filter((item) => item.kind === "op").map((item) => item.label))];
  const isBrief = box.ops.length <= 3 && types.length;
  const leaves = (edge) => edge.kind === "data" && edge.target.role === box.role && !isWithin(edge.target, box);
  const result = box.ops.findLast((item) => item.outgoing.some(leaves));
  // What leaves a layer's gradients or updates is a mix of tensors, for which no one shape stands.
  const output = !box.role && result?.node.outputs[0];
  return [isBrief ? types.join(", ") : counted(box.ops.length, "op"), output && briefTypeOf(output)];
}

function nodeLines({ node, caption }) {
  if (node.kind === "transform") return [`${node.inputs[0].name}, ${node.facts.size}`];
  const shown = node.outputs.slice(0, 2).map(briefTypeOf);
  return [caption !== node.title && caption, ...shown, node.outputs.length > 2 && `and ${node.outputs.length - 2} more`];
}

function labelOf(item) {
  if (item.labelling) return item.labelling;
  const isMinor = item.kind === "state" || item.kind === "constant";
  const lines = [
    [item.label, isMinor ? "name" : "title"],
    ...(item.node ? nodeLines(item) : boxLines(item)).map((text) => [text, "detail"]),
    [item.node?.warning, "warning"],
    [item.milliseconds > 0 && timeOf(item), "time"],
  ]
    .filter(([text]) => text)
    .map(([text, style]) => ({ text: shortened(text), style }));
  const chips = item.node ? [] : chipsOf(item);
  const widest = Math.max(...[...lines, ...chips].map((line) => widthOf(line.text, line.style)));
  const width = item.node ? widest + 22 : Math.max(widest + 48, 150);
  return (item.labelling = { lines, chips, width, height: lines.length * LINE_HEIGHT + chips.length * CHIP_HEIGHT + 11 });
}

// The heading of an open box.
function headingOf(box) {
  const [title, time] = [shortened(box.label), box.milliseconds > 0 && box.kind !== "kernel" ? timeOf(box) : ""];
  return { title, time, width: widthOf(title, "title") + widthOf(time) + 50 };
}
