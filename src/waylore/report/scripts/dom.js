"use strict";
// Building the panel. Text only ever becomes a text node, so no id or name is read as HTML.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (nodes) => nodes.flat(Infinity).filter((node) => node || node === 0);
const el = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => text && el("p", { class: "note" }, text);
const heading = (text) => el("h4", {}, text);
const number = (value) => Math.round(value).toLocaleString("en");
const facts = (pairs) =>
  el(
    "dl",
    {},
    pairs.map(([name, value]) => [el("dt", {}, name), el("dd", {}, el("bdi", {}, value))]),
  );
const labelled = ({ name, line }) => [el("bdi", {}, name), el("span", { class: "note" }, line)];

/** A list of buttons, each {name, line, choose(button)} and perhaps `point`, for hover and focus. */
function choices(items) {
  const button = ({ choose, point, ...text }) =>
    el(
      "button",
      { onclick: (event) => choose(event.currentTarget), onmouseenter: point, onfocus: point },
      labelled(text),
    );
  return el(
    "ol",
    { class: "choices" },
    items.map((item) => el("li", {}, button(item))),
  );
}

function checkbox(label, checked, change) {
  const box = el("input", { type: "checkbox", checked, onchange: () => change(box.checked) });
  return el("label", {}, box, " ", label);
}

function swatch({ colour, width = 4, dashed }) {
  const style = `border-top: ${Math.max(width, 2)}px ${dashed ? "dotted" : "solid"} ${colour}`;
  return el("span", { class: "swatch", style });
}
