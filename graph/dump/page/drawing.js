// Draws the part of the layout that lies in a region, so the number of elements does not grow with the graph.
// Whatever comes from the graph enters the page as a text node, and is never parsed as markup.

// Below this scale no text could be read, so all shapes of one colour are drawn as a single path.
const SMALLEST_DETAILED_SCALE = 0.22;
const HEAT = [[255, 250, 240], [253, 212, 158], [252, 141, 89], [179, 20, 20]];

// What the drawing shows besides the layout. `matchCounts` has the number of matches that each item is or holds.
const marks = { selected: null, matches: new Set(), matchCounts: null, byTime: Boolean(graph.profile), slowest: 0 };
const itemOfElement = new WeakMap();
const chipOfElement = new WeakMap();

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const classes = (...names) => names.filter(Boolean).join(" ");
const slowestShown = (item) => (item.isOpen ? Math.max(0, ...item.children.map(slowestShown)) : item.milliseconds);
// The square root keeps small times apart when one box has most of the run.
const heatOf = (item) => (marks.byTime && marks.slowest ? Math.sqrt(item.milliseconds / marks.slowest) : 0);

function heatColour(heat) {
  const position = heat * (HEAT.length - 1);
  const step = Math.min(Math.floor(position), HEAT.length - 2);
  return `rgb(${HEAT[step].map((low, channel) => Math.round(low + (HEAT[step + 1][channel] - low) * (position - step)))})`;
}

// The names of the fill and the border among the style sheet's colours.
function paletteOf(item) {
  if (item.kind === "transform") return "transform";
  const places = item.node ? [item.node.place] : [...item.places];
  if (marks.byTime || !places.some(Boolean)) return item.node ? "unplaced" : "layer";
  return places.every((place) => place === "cpu") ? "host" : places.some((place) => place && place !== "cpu") ? "device" : "layer";
}

function fillOf(item) {
  const isTimed = marks.byTime && item.kind !== "transform" && (item.children || isOp(item));
  return isTimed ? heatColour(heatOf(item)) : `var(--${paletteOf(item)})`;
}

function group(item, x, y, names, ...children) {
  const made = shape("g", { id: item.id, transform: `translate(${x} ${y})` }, ...children);
  const isDimmed = marks.matchCounts && !marks.matchCounts.has(item) && !item.isOpen;
  const states = [item === marks.selected && "selected", marks.matches.has(item) && "match", isDimmed && "dimmed"];
  made.setAttribute("class", classes(...names, item.kind, ...states));
  itemOfElement.set(made, item);
  return made;
}

function drawChip(chip, y, width) {
  const made = shape(
    "g",
    { class: classes("chip", chip.items[0].node.warning && "warned") },
    shape("rect", { x: 8, y, width: width - 16, height: CHIP_HEIGHT - 3, rx: 8 }),
    shape("text", { x: width / 2, y: y + 12 }, chip.text),
  );
  chipOfElement.set(made, chip);
  return made;
}

function drawClosed(item, x, y) {
  const { lines, chips, width, height } = labelOf(item);
  const rx = { feed: 16, fetch: 16, state: 1, constant: 1 }[item.kind] ?? 6;
  const outline = shape("rect", { class: "outline", width, height, rx });
  Object.assign(outline.style, { fill: fillOf(item), stroke: `var(--${paletteOf(item)}-border)` });
  const parts = [
    outline,
    ...lines.map(({ text, style }, number) => shape("text", { class: style, x: width / 2, y: 17 + number * LINE_HEIGHT }, text)),
    ...chips.map((chip, number) => drawChip(chip, 8 + lines.length * LINE_HEIGHT + number * CHIP_HEIGHT, width)),
  ];
  const names = [item.node?.warning && "warned", item.kind !== "transform" && heatOf(item) > 0.8 && "hot"];
  if (item.node) return group(item, x, y, ["node", ...names], ...parts);
  parts.unshift(shape("rect", { class: "stack", x: 3, y: 3, width, height, rx }));
  parts.push(shape("path", { class: "sign", d: "M8 13h8m-4 -4v8" }));
  const count = marks.matchCounts?.get(item);
  if (count > marks.matches.has(item)) parts.push(shape("text", { class: "found", x: width + 8, y: 14 }, `${count} found`));
  return group(item, x, y, ["box", "closed", ...names], ...parts);
}

function drawHeading(box, x, y) {
  const { title, time } = headingOf(box);
  const made = shape(
    "g",
    { class: classes("heading", box.kind), transform: `translate(${x} ${y})` },
    shape("rect", { width: box.width, height: HEADING_HEIGHT }),
    shape("path", { class: "sign", d: "M8 13h8" }),
    shape("text", { x: 22, y: 17 }, shape("tspan", { class: "title" }, title), shape("tspan", { dx: 10 }, time)),
  );
  itemOfElement.set(made, box);
  return made;
}

function curveThrough(points) {
  const steps = points.slice(1).map(([x, y], index) => {
    const [lastX, lastY] = points[index];
    const middle = (lastY + y) / 2;
    return Math.abs(x - lastX) < 0.01 ? `V${y}` : `C${lastX} ${middle} ${x} ${middle} ${x} ${y}`;
  });
  return `M${points[0]}${steps.join("")}`;
}

function drawLink(link, points) {
  const { selected } = marks;
  const isSelected = selected && link.edges.some((edge) => isWithin(edge.source, selected) !== isWithin(edge.target, selected));
  const kind = link.edges.every((edge) => edge.kind === link.edges[0].kind) ? link.edges[0].kind : "data";
  const [start, end] = [points[0], points.at(-1)];
  const isStub = link.isFar && !isSelected;
  const stubs = [link.from.item && `M${start}m14 0l8 10`, link.to.item && `M${end}m-24 -12l10 12`];
  const names = [...new Set(link.edges.map((edge) => edge.variable))];
  const tip = [...names.slice(0, 8), ...(names.length > 8 ? [`and ${names.length - 8} more`] : [])].join("\n");
  const line = shape("path", { d: isStub ? stubs.filter(Boolean).join("") : curveThrough(points) });
  const made = shape("g", { class: classes("edge", kind, isStub && "far", isSelected && "chosen") }, line, shape("title", {}, tip));
  // A link that goes on through a port has its arrowhead further in.
  if (!isStub && link.to.item && !(link.entry && link.to.item.isOpen)) {
    made.append(shape("path", { class: "head", d: link.isBack ? `M${start}l-3.5 7h7z` : `M${end}l-3.5 -7h7z` }));
  }
  return made;
}

function draw(region, scale) {
  const isDetailed = scale >= SMALLEST_DETAILED_SCALE;
  const [frames, links, fronts] = [[], [], []];
  const [outlines, lines, fills] = [[], [], new Map()];
  const isInRegion = (left, top, right, bottom) =>
    right >= region.left && left <= region.right && bottom >= region.top && top <= region.bottom;

  function visit(item, x, y) {
    const { width, height } = item;
    if (!isInRegion(x, y, x + width, y + height)) return;
    const rectangle = `M${x} ${y}h${width}v${height}h${-width}z`;
    if (!item.isOpen) {
      const fill = marks.matchCounts?.has(item) || item === marks.selected ? "var(--chosen)" : fillOf(item);
      if (isDetailed) fronts.push(drawClosed(item, x, y));
      else fills.set(fill, (fills.get(fill) ?? "") + rectangle);
      return;
    }
    if (item.parent && isDetailed) {
      frames.push(group(item, x, y, ["box", "open"], shape("rect", { class: "outline", width, height, rx: 8 })));
      fronts.push(drawHeading(item, x, y));
    } else if (item.parent) outlines.push(rectangle);
    for (const child of item.children) visit(child, x + child.x, y + child.y);
    // Rows that are less than two pixels apart leave no room for a line.
    if (scale * ROW_GAP < 2) return;
    for (const link of item.arrangement.links) {
      if (!isInRegion(x, y + link.from.top, x + width, y + link.to.bottom)) continue;
      const points = pointsOf(link).map(([across, down]) => [x + across, y + down]);
      if (isDetailed) links.push(drawLink(link, points));
      else if (!link.isFar) lines.push(curveThrough(points));
    }
  }

  visit(root, 0, 0);
  if (isDetailed) return [...frames, ...links, ...fronts];
  const sketch = (fill, d) => shape("path", { class: "sketch", style: `fill: ${fill}`, d });
  return [sketch("none", outlines.join("") + lines.join("")), ...[...fills].map(([fill, d]) => sketch(fill, d))];
}
