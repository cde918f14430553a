// Finds the layers and the nodes that a query names.

function ownText({ node }) {
  const outputs = node.outputs.flatMap((port) => [port.name, typeOf(port)]);
  const line = node.source && `${node.source.file.split(/[\\/]/).pop()}:${node.source.line}`;
  const kernel = node.facts.kernel && `kernel:${node.facts.kernel}`;
  return [node.title, node.kind, node.place, node.warning, line, kernel, ...outputs].join("\n");
}

// The text of the item itself, and that of where it is.
function textsOf(item) {
  const place = `${item.role}\n${item.path}`;
  item.texts ??= [item.node ? ownText(item) : place, `${place}\n${item.node?.facts.layer ?? ""}\n${item.node?.facts["name scope"] ?? ""}`].map(
    (text) => text.toLowerCase(),
  );
  return item.texts;
}

// Every word must be in an item's own text or in its layer's name. A layer that matches stands for what it holds,
// except for nodes that have a word in their titles. Layers come first, and then nodes in running order.
function matchesOf(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const hasAll = (item) => words.every((word) => textsOf(item).some((text) => text.includes(word)));
  const layers = boxes.filter((box) => ["scope", "role"].includes(box.kind) && hasAll(box) && !hasAll(box.parent));
  const isOwnMatch = (item) => !hasAll(item.parent) || words.some((word) => item.label.toLowerCase().includes(word));
  return [...layers, ...[...nodes.values()].filter((item) => hasAll(item) && isOwnMatch(item))];
}

function markMatches(matches, isSearching) {
  marks.matches = new Set(matches);
  marks.matchCounts = isSearching ? new Map() : null;
  for (const match of matches) {
    for (let item = match; item; item = item.parent) marks.matchCounts.set(item, (marks.matchCounts.get(item) ?? 0) + 1);
  }
}
