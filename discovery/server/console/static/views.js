// One function for each page. Each takes the address's parameters and the server's summary.

import { editSplit, editStrategy, instanceActions, removeSplit, setApproval } from "./actions.js";
import { get, servicePath } from "./api.js";
import { badge, button, chip, empty, h, muted, number, section, serviceLink, table } from "./dom.js";
import { drawGraph } from "./graph.js";

const PAGE = 50;
const MOST_EDGES = 400;
const KINDS = { UP: "good", DOWN: "bad", REJECTED: "bad", OUT_OF_SERVICE: "warn", PENDING: "info" };

const words = (status) => status.toLowerCase().replaceAll("_", " ");
const isAdmin = (summary) => summary.caller.role === "admin";
const time = (seconds) => h("time", {}, new Date(seconds * 1000).toLocaleString());

// Only one page of rows is ever fetched or drawn, however large the fleet.
async function paged(path, params, query, draw, nothing) {
  const offset = Math.max(0, Number(params.get("offset")) || 0);
  const { total, items } = await get(path, { q: params.get("q"), offset, limit: PAGE, ...query });
  const step = (text, to) => {
    const target = new URLSearchParams({ ...Object.fromEntries(params), offset: to });
    return h("a", { href: `${location.hash.split("?")[0] || "#/services"}?${target}` }, text);
  };
  return [
    items.length ? draw(items) : empty(params.get("q") || offset ? "Nothing matches." : nothing),
    (total > PAGE || offset > 0) && h("nav", { class: "pager", "aria-label": "Pages" },
      offset > 0 && step("Previous", Math.max(0, offset - PAGE)),
      muted(`${number(Math.min(offset + 1, total))}–${number(Math.min(offset + PAGE, total))} of ${number(total)}`),
      offset + PAGE < total && step("Next", offset + PAGE)),
  ];
}

function health(statuses) {
  const counts = Object.entries(statuses).filter(([, count]) => count);
  if (!counts.length) return badge("bad", "no instances");
  return counts.map(([status, count]) => badge(KINDS[status] ?? "plain", `${number(count)} ${words(status)}`));
}

// Dubbo's consumers, routers and configurators are mirrored as instances that cannot be called.
const category = (instance) => instance.metadata["dubbo.category"];

function instanceTable(instances, summary, withService) {
  return table(instances, {
    Service: withService && ((each) => serviceLink(each.service_id)),
    Instance: (each) => [h("div", { class: "id" }, each.instance_id), muted(each.metadata["dubbo.address"] ?? each.uri)],
    Status: (each) => badge(KINDS[each.status] ?? "plain", category(each) ?? (each.override?.drained ? "drained" : words(each.status))),
    Weight: (each) => !category(each) && [`${each.weight}`, each.override?.weight != null && muted(" (set)")],
    Metadata: (each) => Object.entries(each.metadata).map(([key, value]) => chip(`${key}=${value}`)),
    "Held by": (each) => muted(each.holder === "mirror" ? `mirror of ${each.holder_name}` : each.holder),
    Actions: isAdmin(summary) && ((each) => !category(each) && instanceActions(each, summary.review)),
  }, (each) => `${each.service_id} ${each.instance_id}`);
}

function historyTable(items) {
  return table(items, {
    Time: (each) => time(each.time),
    Who: (each) => [each.who, " ", muted(each.address)],
    Action: (each) => each.action,
    Service: (each) => each.service && !each.action.endsWith("-config") ? serviceLink(each.service) : each.service,
    Instance: (each) => each.instance_id,
    Detail: (each) => each.detail,
  });
}

export async function services(params, summary) {
  const figure = (value, label) => h("div", { class: "card figure" }, h("strong", {}, number(value)), muted(label));
  const up = summary.statuses.UP ?? 0;
  return [
    h("h1", {}, "Services"),
    h("div", { class: "figures" }, figure(summary.services, "services"), figure(up, "instances up"),
      figure(summary.instances - up, "not taking calls"), figure(summary.connections, "connections")),
    await paged("catalog", params, {}, (items) => table(items, {
      Service: (each) => serviceLink(each.name),
      Health: (each) => health(each.statuses),
      Consumers: (each) => number(each.consumers),
      Traffic: ({ policy }) => [policy.strategy && chip(policy.strategy),
        policy.splits?.map((split) => chip(`${split.percent}% → ${split.key}=${split.value}`))],
      Source: summary.mirrors.length > 0 && ((each) => each.sources.map((source) => chip(source))),
    }, (each) => each.name), ["No service is registered. Add ", h("code", {}, 'enable_discovery(app, name="orders")'), " to an app."]),
  ];
}

function traffic(about, summary) {
  const { name, policy, approved } = about;
  const admin = isAdmin(summary);
  const row = (label, value, ...actions) =>
    h("div", { class: "rule" }, muted(label), h("span", {}, value), admin && h("div", { class: "actions" }, actions));
  return h("div", { class: "card" },
    row("Strategy", policy.strategy ?? "the callers' default", button("Change strategy", () => editStrategy(about, summary.strategies))),
    policy.splits?.map((split) => row("Split", [`${split.percent}% to `, chip(`${split.key}=${split.value}`)],
      button("Change split", () => editSplit(name, split)), button("Remove split", () => removeSplit(name, split)))),
    row(policy.splits?.length ? "" : "Split", policy.splits?.length ? "the rest to the others" : "none", button("Add split", () => editSplit(name))),
    summary.review && row("Review", approved ? "every instance is approved" : "each new instance waits for approval",
      button(approved ? "Review each" : "Approve all", setApproval(name, !approved))));
}

export async function service(params, summary) {
  const name = params.get("name"), path = servicePath(name);
  const [about, listed, consumers, overrides, changes] = await Promise.all([
    get(path),
    paged("instances", params, { service: name }, (items) => instanceTable(items, summary), "No instance is registered."),
    get(`${path}/consumers`, { limit: PAGE }),
    get(`${path}/overrides`, { limit: 1000 }),
    get("history", { service: name, limit: 5 }),
  ]);
  const absent = overrides.items.filter((each) => !each.present).slice(0, PAGE);
  return [
    h("h1", {}, name, health(about.statuses)),
    section("Instances", listed),
    section("Traffic", traffic(about, summary)),
    absent.length > 0 && section("Remembered for instances that are away", table(absent, {
      Instance: (each) => each.instance_id,
      Override: (each) => Object.entries(each.override).filter(([key]) => key !== "away_since")
        .map(([key, value]) => chip(`${words(key)}: ${JSON.stringify(value)}`)),
      Actions: isAdmin(summary) && ((each) => instanceActions({ ...each, service_id: name })),
    }, (each) => each.instance_id)),
    section(`Consumers (${number(consumers.total)})`, consumers.total ? table(consumers.items, {
      Name: (each) => each.name ? serviceLink(each.name) : muted("unnamed"),
      Address: (each) => each.address,
      Through: (each) => muted(each.kind),
    }) : empty("Nobody subscribes to it.")),
    changes.total > 0 && section("Latest changes", historyTable(changes.items)),
  ];
}

export const instances = async (params, summary) => [
  h("h1", {}, "Instances"),
  await paged("instances", params, {}, (items) => instanceTable(items, summary, true), "No instance is registered."),
];

export const review = async (params, summary) => [
  h("h1", {}, "Review"),
  await paged("instances", params, { status: "PENDING" }, (items) => instanceTable(items, summary, true), "Nothing waits for approval."),
];

export const history = async (params) => [
  h("h1", {}, "History"),
  await paged("history", params, {}, historyTable, "Nothing has been changed yet."),
];

export async function graph(params) {
  const wanted = (params.get("q") ?? "").toLowerCase();
  const edges = (await get("graph")).filter((edge) => `${edge.consumer} ${edge.service}`.toLowerCase().includes(wanted));
  return [
    h("h1", {}, "Who calls whom"),
    edges.length > MOST_EDGES && muted(`The first ${MOST_EDGES} of ${number(edges.length)} links. Search to narrow them.`),
    edges.length ? drawGraph(edges.slice(0, MOST_EDGES)) : empty(wanted ? "Nothing matches." : "No client subscribes to a service."),
  ];
}

export async function configuration(params) {
  const [group, data_id] = [params.get("group"), params.get("data_id")];
  if (data_id) {
    const entry = await get(`configs/${encodeURIComponent(group)}/${encodeURIComponent(data_id)}`);
    return [h("h1", {}, data_id, chip(group)), h("pre", { class: "card", tabindex: 0 }, entry.content)];
  }
  return [
    h("h1", {}, "Configuration"),
    await paged("configs", params, {}, (items) => table(items, {
      Entry: ({ group, data_id }) => h("a", { href: `#/configuration?${new URLSearchParams({ group, data_id })}` }, data_id),
      Group: (each) => each.group,
      Type: (each) => each.type,
      Characters: (each) => number(each.size),
      Listeners: (each) => number(each.listeners),
      Changed: (each) => time(each.modified),
    }), "No Nacos client has published an entry."),
  ];
}

export const nodes = async (params, { cluster }) => [
  h("h1", {}, "Nodes"),
  cluster ? [
    h("p", { class: "muted" }, `etcd at ${cluster.etcd}; ${number(cluster.backlog)} change(s) wait to be written.`),
    table(cluster.nodes, {
      Node: (each) => [each.address, each.self && muted(" (this one)")],
      State: (each) => badge({ serving: "good", joining: "info" }[each.state] ?? "warn", each.state),
      Clients: (each) => number(each.clients),
      Instances: (each) => number(each.instances),
      Lag: (each) => `${number(Math.round(each.lag * 1000))} ms`,
    }, (each) => each.id),
  ] : empty("This server is not part of a cluster."),
];
