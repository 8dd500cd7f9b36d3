// The governance actions. The server's change feed, not the action, is what updates the page.

import { call, instancePath, servicePath } from "./api.js";
import { ask, button, h } from "./dom.js";

function now(method, path, options) {
  return () => call(method, path, options).catch((error) => ask("That did not work", error.message, {}, () => {}, "OK"));
}

export function instanceActions({ service_id, instance_id, status, weight, override }, review) {
  const path = instancePath(service_id, instance_id);
  const action = (text, onclick, kind) => button(text, onclick, { "aria-label": `${text} ${instance_id}`, class: kind });
  return h("div", { class: "actions" },
    override?.drained ? action("Resume", now("POST", `${path}/resume`)) : status && action("Drain", now("POST", `${path}/drain`)),
    (status === "PENDING" || override?.decision === "rejected") && action("Approve", now("POST", `${path}/approve`), "primary"),
    review && status && status !== "REJECTED" && action("Reject", now("POST", `${path}/reject`)),
    status && action("Weight", () => editWeight(path, instance_id, weight)),
    status && action("Metadata", () => editMetadata(path, instance_id, override?.metadata ?? {})),
    override && action("Reset", () => reset(path, instance_id)));
}

function editWeight(path, id, value) {
  ask(`Weight of ${id}`, "0 gets no traffic. Leave it blank to return to the instance's own weight.",
    { Weight: h("input", { name: "weight", type: "number", min: 0, step: "any", value, onfocus: (event) => event.target.select() }) },
    ({ weight }) => call("PUT", `${path}/weight`, { body: { weight: weight === "" ? null : Number(weight) } }));
}

function editMetadata(path, id, overlay) {
  // A line cannot spell every pair, so one that is left as it was stands for the pair that it came from.
  const lines = new Map(Object.entries(overlay).map((entry) => [entry.join("=").replace(/\r\n?|\n/g, "↵"), entry]));
  ask(`Metadata of ${id}`, "One key=value to a line, laid over the instance's own.",
    { Metadata: h("textarea", { name: "text", rows: 6 }, [...lines.keys()].join("\n")) },
    ({ text }) => {
      const pairs = text.split("\n").filter((line) => line.trim()).map((line) => lines.get(line) ?? pair(line));
      return call("PUT", `${path}/metadata`, { body: { metadata: Object.fromEntries(pairs) } });
    });
}

function reset(path, id) {
  ask(`Reset ${id}`, "Forget its drain, weight, metadata and review decision.", {},
    () => call("DELETE", `${path}/override`), "Reset");
}

function pair(line) {
  const [, key, value] = line.match(/^([^=]+)=(.*)$/s) ?? [];
  if (!key) throw new Error(`Write key=value, not "${line}".`);
  return [key.trim(), value.trim()];
}

export function editStrategy({ name, policy }, strategies) {
  const options = ["", ...strategies].map((value) =>
    h("option", { value, selected: value === (policy.strategy ?? "") }, value || "the callers' default"));
  ask(`Strategy of ${name}`, "A caller's own setting wins over this one.",
    { Strategy: h("select", { name: "strategy" }, options) },
    ({ strategy }) => call("PUT", `${servicePath(name)}/strategy`, { body: { strategy: strategy || null } }));
}

export function editSplit(name, split) {
  ask(`Split traffic to ${name}`, "This share of the calls goes to the instances with this metadata. 0 rolls back.", {
    Metadata: h("input", { name: "match", required: true, placeholder: "version=2", readonly: !!split, value: split && `${split.key}=${split.value}` }),
    Percent: h("input", { name: "percent", type: "number", required: true, min: 0, max: 100, step: "any", value: split?.percent }),
  }, ({ match, percent }) => {
    const [key, value] = split ? [split.key, split.value] : pair(match);
    return call("PUT", `${servicePath(name)}/splits`, { body: { key, value, percent: Number(percent) } });
  });
}

export function removeSplit(name, { key, value }) {
  ask(`Remove the rule for ${key}=${value}`, "Its instances then share the traffic like any other.", {},
    () => call("DELETE", `${servicePath(name)}/splits`, { query: { key, value } }), "Remove");
}

export const setApproval = (name, approved) => now("PUT", `${servicePath(name)}/approval`, { body: { approved } });
