"use strict";
// Helpers for lists and elements. Text from the report reaches the page only as text nodes, so it can't become markup.

const PAGE = 20;

const byId = (id) => document.getElementById(id);
const number = (n) => n.toLocaleString("en");
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);
const distinct = (items) => [...new Set(items)];
const dotted = (facts) => facts.filter(Boolean).join(" · ");
const abridged = (names) => names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");

function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const quiet = (text) => el("p", { className: "quiet" }, text);
const badge = (text) => el("span", { className: "badge" }, text);

function inOrder(values, order) {
  const present = distinct(values);
  return [...order.filter((value) => present.includes(value)), ...present.filter((value) => !order.includes(value))];
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Appends the first of a long list, and a button for the next ones.
function appendPaged(parent, items, render, size, start = 0) {
  const views = items.slice(start, start + size).map(render);
  parent.append(...views);
  const left = items.length - start - size;
  if (left <= 0) return views;
  const more = el("button", { className: "more" }, `Show more (${number(left)} left)`);
  more.onclick = () => {
    more.remove();
    const [first] = appendPaged(parent, items, render, Math.max(size, PAGE), start + size);
    first.querySelector("summary, button")?.focus({ preventScroll: true });
  };
  parent.append(more);
  return views;
}

function copyBox(text, className) {
  const code = el("code", {}, text);
  const button = el("button", {}, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // pages served over plain HTTP have no clipboard object
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
  return el("div", { className: `box ${className}` }, code, button);
}
