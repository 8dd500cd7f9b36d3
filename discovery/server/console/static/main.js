// Routing, signing in, and keeping the page live.

import { call, get, session } from "./api.js";
import { ask, badge, button, empty, h, patch } from "./dom.js";
import * as views from "./views.js";

const $ = (selector) => document.querySelector(selector);
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function route() {
  const [, name, query] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  return { name: name in views ? name : "services", params: new URLSearchParams(query) };
}

function drawFrame(summary, current) {
  const pending = summary.statuses.PENDING;
  const tabs = {
    services: "Services",
    instances: "Instances",
    graph: "Graph",
    review: summary.review && ["Review", pending > 0 && badge("info", `${pending}`)],
    history: "History",
    configuration: summary.nacos && "Configuration",
    nodes: summary.cluster && "Nodes",
  };
  patch($("#tabs"), Object.entries(tabs).map(([name, label]) =>
    label && h("a", { href: `#/${name}`, "aria-current": name.startsWith(current) && "page" }, label)));
  const namespaces = [...new Set([session.namespace, ...summary.namespaces])].sort();
  patch($("#namespace"), namespaces.map((name) => h("option", {}, name)));
  $("#namespace").value = session.namespace;
  $("#sign-out").hidden = !session.token;
  $("#sign-out").textContent = `Sign out ${summary.caller.name}`;
  patch($("#link"), summary.stale ? badge("warn", "stale") : badge("good", "live"));
  const problems = [summary.cluster?.problem, ...summary.mirrors.map((each) => each.error && `${each.source}: ${each.error}`)];
  patch($("#notice"), problems.map((problem) => problem && h("p", {}, problem)));
}

function signIn() {
  ask("Sign in", "This registry needs a token. It is kept in this tab only.",
    { Token: h("input", { name: "token", type: "password", required: true, autocomplete: "off" }) },
    async ({ token }) => {
      session.token = token.trim();
      const { caller, namespaces } = await get("summary");
      // A token's namespaces may be patterns, which name none.
      const own = [...namespaces, ...caller.namespaces.filter((name) => /^\w[\w.-]*$/.test(name))];
      if (caller.namespaces.length && own.length && !own.includes(session.namespace)) session.namespace = own[0];
      location.reload();
    }, "Sign in");
}

let drawing = 0;

// Returns the revision that the page now shows.
async function draw() {
  const turn = ++drawing, { name, params } = route();
  const summary = await get("summary");
  const content = await views[name](params, summary).catch((error) => {
    if (![400, 403, 404].includes(error.status)) throw error;
    return empty(error.message);
  });
  if (turn === drawing) {
    drawFrame(summary, name);
    patch($("main"), content);
    document.title = `${params.get("name") ?? name} · discovery`;
  }
  return summary.revision;
}

function report(error) {
  if (error.status === 401) {
    patch($("#link"));
    patch($("main"), empty("This registry needs a token. ", button("Sign in", signIn)));
  } else {
    patch($("#link"), badge("bad", "offline"));
    patch($("#notice"), h("p", {}, error.status ? error.message : "The server does not answer. This is what was last known."));
  }
}

async function stayLive() {
  for (;;) {
    try {
      const started = performance.now();
      const index = await draw();
      // However busy the fleet is, one open console takes only a small share of the server.
      await pause(Math.max(200, 5 * (performance.now() - started)));
      await call("GET", "changes", { query: { index, wait: 20 }, seconds: 30 });
    } catch (error) {
      report(error);
      if (error.status === 401) return signIn();
      await pause(1000);
    }
  }
}

const redraw = () => draw().catch(report);

let typing;
$("#search").oninput = ({ target }) => {
  const { name, params } = route();
  params.delete("offset");
  params.set("q", target.value);
  history.replaceState(null, "", `#/${name}?${params}`);
  clearTimeout(typing);
  typing = setTimeout(redraw, 150);
};
$("#namespace").onchange = ({ target }) => {
  session.namespace = target.value;
  redraw();
};
$("#sign-out").onclick = () => {
  sessionStorage.clear();
  location.reload();
};
const showSearch = () => ($("#search").value = route().params.get("q") ?? "");
addEventListener("hashchange", () => {
  showSearch();
  $("main").focus();
  redraw();
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    $("#search").focus();
  }
});

showSearch();
stayLive();
