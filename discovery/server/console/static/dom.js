// Building blocks. Strings only ever become text nodes, never markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "text", "title"]);

export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag) || attributes.svg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

// Changes only what differs, so that focus, a selection and a click in progress survive a live update.
export function patch(parent, ...wanted) {
  wanted = wanted.flat(Infinity).filter(Boolean);
  wanted.forEach((next, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(next);
    else if (!isSameKind(current, next)) current.replaceWith(next);
    else if (current.nodeType === Node.ELEMENT_NODE) {
      for (const { name } of [...current.attributes]) if (!next.hasAttribute(name)) current.removeAttribute(name);
      for (const { name, value } of next.attributes) if (current.getAttribute(name) !== value) current.setAttribute(name, value);
      current.onclick = next.onclick;
      patch(current, [...next.childNodes]);
    } else if (current.data !== next.data) current.data = next.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// A row with a key is never reused for another: the button under the pointer would change its meaning.
const isSameKind = (a, b) => a.nodeName === b.nodeName && a.dataset?.key === b.dataset?.key;

export const number = (value) => value.toLocaleString("en");
export const muted = (...children) => h("span", { class: "muted" }, children);
export const chip = (...children) => h("span", { class: "chip" }, children);
export const badge = (kind, text) => h("span", { class: `badge ${kind}` }, text);
export const empty = (...children) => h("p", { class: "empty" }, children);
export const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);
export const button = (text, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, text);
export const serviceHref = (name) => `#/service?${new URLSearchParams({ name })}`;
export const serviceLink = (name) => h("a", { href: serviceHref(name) }, name);

// `columns` maps each heading to a function that gives a row's cell.
export function table(rows, columns, key = () => null) {
  const cells = Object.entries(columns).filter(([, cell]) => cell);
  return h("div", { class: "card" }, h("table", {},
    h("thead", {}, h("tr", {}, cells.map(([heading]) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map((row) =>
      h("tr", { "data-key": key(row) }, cells.map(([, cell]) => h("td", {}, cell(row))))))));
}

// A dialog with a form. It stays open, showing the reason, until `submit` succeeds.
export function ask(title, help, fields, submit, verb = "Save") {
  const dialog = document.querySelector("dialog");
  const problem = h("p", { class: "problem", role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  dialog.replaceChildren(h("form", { onsubmit },
    h("h2", { id: "dialog-title" }, title),
    h("p", { class: "muted" }, help),
    Object.entries(fields).map(([label, field]) => h("label", {}, label, field)),
    problem,
    h("footer", {}, h("button", { class: "primary" }, verb), button("Cancel", () => dialog.close()))));
  if (!dialog.open) dialog.showModal();
}
