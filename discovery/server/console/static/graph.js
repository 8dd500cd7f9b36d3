// Who calls whom: callers on the left, and each service to the right of all that call it.

import { h, serviceHref } from "./dom.js";

const WIDTH = 190, HEIGHT = 38, COLUMN = 280, ROW = 56;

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
    [name, { x: 8 + column * COLUMN, y: 8 + (row + (rows - names.length) / 2) * ROW }])));

  const arrows = edges.map(({ consumer, service, connections }) => {
    const from = places.get(consumer), to = places.get(service);
    const x = from.x + WIDTH, y = from.y + HEIGHT / 2, endY = to.y + HEIGHT / 2;
    return h("path", { class: "edge", d: `M${x} ${y}C${x + 50} ${y} ${to.x - 50} ${endY} ${to.x} ${endY}m-8 -5l8 5l-8 5` },
      h("title", {}, `${consumer || "Unnamed clients"} → ${service}: ${connections} connection(s)`));
  });
  const boxes = [...places].map(([name, { x, y }]) =>
    h(name ? "a" : "g", { svg: true, class: "node", href: name ? serviceHref(name) : null },
      h("title", {}, name),
      h("rect", { x, y, width: WIDTH, height: HEIGHT, rx: 8 }),
      h("text", { x: x + WIDTH / 2, y: y + HEIGHT / 2 }, name.length > 22 ? `${name.slice(0, 21)}…` : name || "unnamed clients")));
  const size = { width: (columns.length - 1) * COLUMN + WIDTH + 16, height: rows * ROW };
  return h("div", { class: "card graph" }, h("svg", { ...size, role: "group", "aria-label": "Who calls whom" }, arrows, boxes));
}
