// Who calls whom: callers on the left, and each service to the right of all that call it.

import { h, serviceHref } from "./dom.js";

const WIDTH = 190, HEIGHT = 38, COLUMN = 280, ROW = 56, GAP = COLUMN - WIDTH, TOP = 32;

function columnsOf(edges) {
  const callers = new Map(edges.flatMap(({ consumer, service }) => [[consumer, []], [service, []]]));
  for (const { consumer, service } of edges) callers.get(service).push(consumer);
  const depths = new Map();
  const depth = (name) => {
    if (!depths.has(name)) {
      depths.set(name, -1); // a cycle ends here
      depths.set(name, 1 + Math.max(-1, ...callers.get(name).map(depth)));
    }
    return depths.get(name);
  };
  const columns = [];
  for (const name of [...callers.keys()].sort()) (columns[depth(name)] ??= []).push(name);
  return columns;
}

export function drawGraph(edges) {
  const columns = columnsOf(edges);
  const rows = Math.max(...columns.map((names) => names.length));
  const places = new Map(columns.flatMap((names, column) => names.map((name, row) =>
    [name, { x: 24 + column * COLUMN, y: TOP + (row + (rows - names.length) / 2) * ROW }])));

  const arrows = edges.map(({ consumer, service, connections }, index) => {
    const from = places.get(consumer), to = places.get(service);
    const x = from.x + WIDTH, y = from.y + HEIGHT / 2, endY = to.y + HEIGHT / 2;
    const bend = (x0, y0, x1, y1) => `C${x0 + GAP / 2} ${y0} ${x1 - GAP / 2} ${y1} ${x1} ${y1}`;
    // Any but the next column is reached over the top: a line behind a box would seem to start there.
    const lane = 4 + (index % 4) * 6;
    const route = to.x - x === GAP ? bend(x, y, to.x, endY)
      : to.x > x ? `${bend(x, y, x + GAP, lane)}H${to.x - GAP}${bend(to.x - GAP, lane, to.x, endY)}`
      : `h16V${lane}H${to.x - 20}V${endY}h20`;
    return h("path", { class: "edge", d: `M${x} ${y}${route}m-8 -5l8 5l-8 5` },
      h("title", {}, `${consumer || "Unnamed clients"} → ${service}: ${connections} connection(s)`));
  });
  const boxes = [...places].map(([name, { x, y }]) =>
    h(name ? "a" : "g", { svg: true, class: "node", href: name ? serviceHref(name) : null },
      h("title", {}, name),
      h("rect", { x, y, width: WIDTH, height: HEIGHT, rx: 8 }),
      h("text", { x: x + WIDTH / 2, y: y + HEIGHT / 2 }, name.length > 22 ? `${name.slice(0, 21)}…` : name || "unnamed clients")));
  const size = { width: (columns.length - 1) * COLUMN + WIDTH + 48, height: TOP + rows * ROW };
  return h("div", { class: "card graph" }, h("svg", { ...size, role: "group", "aria-label": "Who calls whom" }, arrows, boxes));
}
