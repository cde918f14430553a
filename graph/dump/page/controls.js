// What the pointer, the keys and the buttons do.

const search = byId("search");
let matches = [];
let current = -1;
// The boxes that were opened only to reach the current match. They close again on the way to the next.
let openedForMatch = [];

function select(item, changes) {
  marks.selected = item;
  describe(item);
  redraw(changes);
}

function toggle(box, isDeep) {
  const isOpen = !box.isOpen;
  const changed = isDeep ? boxes.filter((each) => isWithin(each, box) && each.kind !== "kernel") : [];
  openedForMatch = [];
  select(box, viewAfter(() => [box, ...changed].forEach((each) => setOpen(each, isOpen)), box));
}

// Opens the way to the item, and returns the boxes that it had to open.
function goTo(item) {
  showText(false);
  const closed = boxesRound(item).filter((box) => !box.isOpen);
  for (const box of closed) setOpen(box, true);
  layOut(root);
  select(item, viewOf(item, Math.max(view.scale, READABLE_SCALE)));
  return closed;
}

function setMatches(found, isSearching) {
  [matches, current] = [found, -1];
  markMatches(matches, isSearching);
  byId("count").value = isSearching ? `${matches.length} found` : "";
  redraw();
}

function nextMatch(isBackwards) {
  if (!matches.length) return;
  current = isBackwards ? (current > 0 ? current : matches.length) - 1 : (current + 1) % matches.length;
  byId("count").value = `${current + 1} of ${matches.length}`;
  for (const box of openedForMatch) setOpen(box, false);
  openedForMatch = goTo(matches[current]);
}

// Goes to the first of the items. If there are more, Enter steps through them as through a search's matches.
function stepThrough(items) {
  if (items.length === 1) return goTo(items[0]);
  search.value = "";
  setMatches(items, true);
  nextMatch(false);
  search.focus();
}

function showTopLevel() {
  for (const box of boxes) setOpen(box, startsOpen(box));
  openedForMatch = [];
  layOut(root);
  const scale = Math.max(fittingScale(), SMALLEST_READABLE_SCALE);
  const start = viewOf(root, scale);
  // In a drawing that is wider than the view, the middle of the top may be empty.
  if (scale > scaleToFit(root.width, 0)) start.x = root.arrangement.rows[1].find((vertex) => vertex.item)?.x ?? start.x;
  select(null, start);
}

function openAll() {
  for (const box of boxes) setOpen(box, true);
  openedForMatch = [];
  layOut(root);
  const item = marks.selected ?? nodes.get("n0") ?? root;
  redraw(viewOf(item, Math.max(view.scale, SMALLEST_READABLE_SCALE)));
}

function showText(isShown) {
  if (isShown) byId("text").textContent ||= graph.text;
  byId("text").hidden = !isShown;
  canvas.hidden = isShown;
  byId("show-text").setAttribute("aria-pressed", isShown);
}

function colourByTime(isOn) {
  marks.byTime = isOn;
  byId("by-time").setAttribute("aria-pressed", isOn);
  byId("heat").hidden = !isOn;
}

function click(target, event) {
  const chip = chipOfElement.get(target.closest(".chip"));
  const drawnItem = itemOfElement.get(target.closest(".node, .box, .heading"));
  const item = drawnItem ?? itemAt(event.clientX, event.clientY);
  if (chip) stepThrough(chip.items);
  else if (item && view.scale < SMALLEST_DETAILED_SCALE) goTo(item);
  else if (item?.children && (!item.isOpen || target.closest(".heading"))) toggle(item, event.shiftKey);
  else select(item);
}

let drag = null;
canvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || !event.isPrimary) return;
  drag = { x: event.clientX, y: event.clientY, distance: 0, target: event.target };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (!drag || !event.isPrimary) return;
  const [right, down] = [event.clientX - drag.x, event.clientY - drag.y];
  Object.assign(drag, { x: event.clientX, y: event.clientY, distance: drag.distance + Math.hypot(right, down) });
  pan(right, down);
});
canvas.addEventListener("pointerup", (event) => {
  if (drag && drag.distance < 4) click(drag.target, event);
  drag = null;
});
canvas.addEventListener("pointercancel", () => (drag = null));
canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    if (event.shiftKey) pan(0, -(event.deltaY || event.deltaX) * pixels);
    else zoom(Math.exp((-event.deltaY * pixels) / 400), offsetFromCentre(event.clientX, event.clientY));
  },
  { passive: false },
);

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
  PageUp: () => pan(0, 0.9 * canvas.clientHeight),
  PageDown: () => pan(0, -0.9 * canvas.clientHeight),
  " ": () => marks.selected?.children && toggle(marks.selected, false),
  Backspace: () => marks.selected?.parent.parent && toggle(marks.selected.parent, false),
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    search.value = "";
    search.blur();
    setMatches([], false);
    select(null);
  } else if (event.target === search) {
    if (event.key === "Enter") nextMatch(event.shiftKey);
  } else if (keys[event.key] && !canvas.hidden && !(event.ctrlKey || event.metaKey || event.altKey)) {
    if (event.key === " " && event.target.matches("button")) return;
    event.preventDefault();
    keys[event.key]();
  }
});
search.addEventListener("input", () => setMatches(matchesOf(search.value), Boolean(search.value.trim())));
const buttons = {
  "zoom-in": keys["+"],
  "zoom-out": keys["-"],
  fit,
  "top-level": showTopLevel,
  "open-all": openAll,
  "by-time": () => {
    colourByTime(!marks.byTime);
    redraw();
  },
};
for (const [id, action] of Object.entries(buttons)) {
  byId(id).addEventListener("click", () => {
    showText(false);
    action();
  });
}
byId("show-text").addEventListener("click", () => showText(!canvas.hidden));
new ResizeObserver(() => show()).observe(canvas);

byId("by-time").hidden = !graph.profile;
byId("ramp").style.background = `linear-gradient(to right, ${HEAT.map((colour) => `rgb(${colour})`)})`;
colourByTime(Boolean(graph.profile));
showTopLevel();
