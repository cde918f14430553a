// Pan and zoom. The view is the point of the drawing at the canvas's centre, and pixels per point.

const READABLE_SCALE = 1;
const SMALLEST_READABLE_SCALE = 0.7;
const LARGEST_FITTING_SCALE = 1.3;
const LARGEST_SCALE = 6;
const MARGIN = 24;

const byId = (id) => document.getElementById(id);
const canvas = byId("canvas");
const svg = canvas.querySelector("svg");
const view = { x: 0, y: 0, scale: 1 };
// What was last drawn. It is larger than the view, so most moves need no drawing.
let drawn = null;

function regionInView(factor) {
  const [across, down] = [canvas.clientWidth, canvas.clientHeight].map((pixels) => (factor * pixels) / view.scale / 2);
  return { left: view.x - across, right: view.x + across, top: view.y - down, bottom: view.y + down };
}

function show(changes) {
  Object.assign(view, changes);
  const { left, right, top, bottom } = regionInView(1);
  svg.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
  const isCovered = drawn && left >= drawn.left && right <= drawn.right && top >= drawn.top && bottom <= drawn.bottom;
  const hasSameDetail = drawn && view.scale >= SMALLEST_DETAILED_SCALE === drawn.scale >= SMALLEST_DETAILED_SCALE;
  if (isCovered && hasSameDetail && view.scale < 2 * drawn.scale) return;
  drawn = { ...regionInView(1.8), scale: view.scale };
  svg.replaceChildren(...draw(drawn, view.scale));
}

// Call it when the layout or the marks have changed.
function redraw(changes) {
  marks.slowest = slowestShown(root);
  byId("slowest").textContent = formatMilliseconds(marks.slowest);
  drawn = null;
  show(changes);
}

const scaleToFit = (width, height) =>
  Math.max(Math.min((canvas.clientWidth - 2 * MARGIN) / width, (canvas.clientHeight - 2 * MARGIN) / height), 1e-4);
const fittingScale = () => Math.min(scaleToFit(root.width, root.height), LARGEST_FITTING_SCALE);

// The view with the item in its middle, or with the item's top at its top if the item is too tall for that.
function viewOf(item, scale) {
  const { x, y, width, height } = frameOf(item);
  return { x: x + width / 2, y: y + Math.min(height / 2, (canvas.clientHeight / 2 - MARGIN) / scale), scale };
}

function fit() {
  show(viewOf(root, fittingScale()));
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

// Lays out the changes that `change` makes. Returns the view in which the middle of the item's top edge has
// stayed where it was, or has moved just enough to bring the item into sight.
function viewAfter(change, item) {
  const before = frameOf(item);
  change();
  layOut(root);
  const after = frameOf(item);
  const scale = Math.min(view.scale, Math.max(scaleToFit(after.width, 0), SMALLEST_READABLE_SCALE));
  const kept = view.scale / scale;
  const x = after.x + after.width / 2 + (view.x - before.x - before.width / 2) * kept;
  const y = after.y + (view.y - before.y) * kept;
  const [across, down] = [canvas.clientWidth, canvas.clientHeight].map((pixels) => (pixels / 2 - MARGIN) / scale);
  return {
    x: Math.min(Math.max(x, after.x + after.width - across), after.x + across),
    y: Math.min(Math.max(y, after.y + after.height - down), after.y + down),
    scale,
  };
}

// The innermost shown item at a point of the screen, for when the drawing has no element for each.
function itemAt(clientX, clientY) {
  const [right, down] = offsetFromCentre(clientX, clientY);
  let [item, x, y] = [root, view.x + right / view.scale, view.y + down / view.scale];
  while (item.isOpen) {
    const child = item.children.find((each) => x >= each.x && x <= each.x + each.width && y >= each.y && y <= each.y + each.height);
    if (!child) break;
    [item, x, y] = [child, x - child.x, y - child.y];
  }
  return item === root ? null : item;
}
