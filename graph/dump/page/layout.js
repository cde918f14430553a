// Gives sizes and coordinates to what is open. An item's `x` and `y` are its top left corner inside its parent.

const ROW_GAP = 24;
const HEADING_HEIGHT = 24;
const PADDING = 14;
const PLACING_SWEEPS = 4;

const gapBetween = (a, b) => (a.width + b.width) / 2 + (a.item && b.item ? 18 : 12);
// How far right of an open box's centre a link meets it.
const portOffset = ({ item }, port) => (port && item?.isOpen ? port.x - item.width / 2 : 0);
const startOffset = (link) => portOffset(link.from, link.exit);
const endOffset = (link) => portOffset(link.to, link.entry);

// The main path is kept straight, and lanes and weights give way to it.
function stiffness(vertex) {
  if (!vertex.item) return 1;
  if (vertex.item.node && !vertex.item.incoming.length && vertex.item.kind !== "feed") return 0.05;
  return 10000;
}

// Where the vertex would make its segments on one side vertical: the weighted median of what each asks for.
function wantedX(vertex, segments) {
  const wishes = segments.map(({ upper, lower, link }) => {
    const shift = (upper.item ? startOffset(link) : 0) - (lower.item ? endOffset(link) : 0);
    return lower === vertex ? [upper.x + shift, stiffness(upper)] : [lower.x - shift, stiffness(lower)];
  });
  wishes.sort((a, b) => a[0] - b[0]);
  let rest = wishes.reduce((sum, [, weight]) => sum + weight, 0) / 2;
  for (const [index, [x, weight]] of wishes.entries()) {
    rest -= weight;
    if (Math.abs(rest) < 1e-6) return (x + wishes[index + 1][0]) / 2;
    if (rest < 0) return x;
  }
}

// Moves a row's vertices as near to where they want to be as their order and widths allow. That is isotonic
// regression: neighbours that would overlap are pooled into a run, which sits at their weighted mean.
function placeRow(row, side) {
  const runs = [];
  let offset = 0;
  const offsets = row.map((vertex, index) => (offset += index ? gapBetween(row[index - 1], vertex) : 0));
  row.forEach((vertex, index) => {
    const wanted = wantedX(vertex, vertex[side]);
    let weight = wanted === undefined ? 0.001 : stiffness(vertex);
    let [start, x] = [index, (wanted ?? vertex.x) - offsets[index]];
    while (runs.length && runs.at(-1).x > x) {
      const run = runs.pop();
      x = (x * weight + run.x * run.weight) / (weight + run.weight);
      [start, weight] = [run.start, weight + run.weight];
    }
    runs.push({ start, x, weight });
  });
  runs.forEach(({ start, x }, number) => {
    for (let index = start; index < (runs[number + 1]?.start ?? row.length); index++) row[index].x = x + offsets[index];
  });
}

// Makes a lane vertical for as many rows at a time as leave it room.
function straighten(lane, rows) {
  let [run, low, high] = [[], -Infinity, Infinity];
  const settle = () => {
    const x = Math.min(Math.max(run[0]?.x, low), high);
    for (const bend of run) bend.x = x;
  };
  for (const bend of lane) {
    const index = rows[bend.row].indexOf(bend);
    const [left, right] = [rows[bend.row][index - 1], rows[bend.row][index + 1]];
    const least = left ? left.x + gapBetween(left, bend) : -Infinity;
    const most = right ? right.x - gapBetween(bend, right) : Infinity;
    if (least > high + 1 || most < low - 1) {
      settle();
      [run, low, high] = [[], -Infinity, Infinity];
    }
    run.push(bend);
    [low, high] = [Math.max(low, least), Math.min(high, most)];
  }
  settle();
}

function placeAcross(box) {
  const { rows, lanes } = box.arrangement;
  for (const row of rows) placeRow(row, "above");
  for (let count = 0; count < PLACING_SWEEPS; count++) {
    for (const row of rows) placeRow(row, "above");
    for (const row of rows.toReversed()) placeRow(row, "below");
  }
  // The last sweep upwards settled the weights and the entries, and this settles the exits.
  placeRow(rows.at(-1), "above");
  for (const lane of [...lanes, ...lanes]) straighten(lane, rows);
  const vertices = rows.flat();
  const left = vertices.reduce((least, vertex) => Math.min(least, vertex.x - vertex.width / 2), vertices[0]?.x ?? 0);
  const right = vertices.reduce((most, vertex) => Math.max(most, vertex.x + vertex.width / 2), left);
  box.width = Math.max(right - left + 2 * PADDING, box.parent ? headingOf(box).width : 0);
  for (const vertex of vertices) vertex.x += (box.width - left - right) / 2;
}

function placeDown(box) {
  const { rows } = box.arrangement;
  let top = 0;
  rows.forEach((row, number) => {
    const height = number ? Math.max(0, ...row.map((vertex) => vertex.item?.height ?? 0)) : HEADING_HEIGHT - 10;
    // Links that run far sideways need more room to be told apart.
    const sideways = row.flatMap((vertex) => vertex.above).map(({ upper, lower }) => Math.abs(upper.x - lower.x));
    if (number) top += (number === rows.length - 1 ? PADDING : ROW_GAP) + Math.min(Math.max(0, ...sideways) / 16, 36);
    for (const vertex of row) {
      Object.assign(vertex, { top, bottom: top + height });
      if (!vertex.item) continue;
      // What reads nothing sits at the bottom of its row, near its reader.
      const y = vertex.above.length || !vertex.below.length ? top : top + height - vertex.item.height;
      Object.assign(vertex.item, { x: vertex.x - vertex.width / 2, y });
    }
    top += height;
  });
  box.height = top;
}

// Only what has changed since the last call is laid out again.
function layOut(item) {
  if (item.isLaidOut) return;
  item.isLaidOut = true;
  if (!item.isOpen) {
    ({ width: item.width, height: item.height } = labelOf(item));
    return;
  }
  item.arrangement ??= arrange(item);
  item.children.forEach(layOut);
  for (const vertex of item.arrangement.rows.flat()) Object.assign(vertex, { x: 0, width: vertex.item?.width ?? 0 });
  placeAcross(item);
  placeDown(item);
}

function setOpen(box, isOpen) {
  if (box.isOpen === isOpen) return;
  box.isOpen = isOpen;
  for (let each = box; each; each = each.parent) each.isLaidOut = false;
}

// A shown item's rectangle in the whole drawing.
function frameOf(item) {
  const frame = { x: 0, y: 0, width: item.width, height: item.height };
  for (let each = item; each.parent; each = each.parent) [frame.x, frame.y] = [frame.x + each.x, frame.y + each.y];
  return frame;
}

// The points that a link passes inside its box, from top to bottom.
function pointsOf(link) {
  const { from, to } = link;
  // A link that was turned round keeps clear of the one that goes the other way.
  const aside = link.isBack ? 18 : 0;
  const [startX, endX] = [from.x + startOffset(link) + aside, to.x + endOffset(link) + aside];
  const start = [startX, from.item ? from.item.y + from.item.height : from.top];
  const end = [endX, to.item ? to.item.y : to.top];
  if (link.isFar) return [start, end];
  const bends = link.bends.flatMap((bend) => [[bend.x, bend.top], [bend.x, bend.bottom]]);
  return [start, [startX, from.bottom], ...bends, [endX, to.top], end];
}
