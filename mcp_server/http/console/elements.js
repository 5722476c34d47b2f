// The one way in which this page makes elements. A string is only ever a text node.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter(Boolean));
  return made;
}

export const byId = (id) => document.getElementById(id);

export const mark = (text, tone = "") => element("span", `mark ${tone}`, text);

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const term = (name, ...values) =>
  element("div", "", element("dt", "", name), element("dd", "", ...values));

export function button(text, onclick, className = "") {
  return Object.assign(element("button", className, text), { type: "button", onclick });
}

export const link = (hash, className, ...children) =>
  Object.assign(element("a", className, ...children), { href: `#${hash}` });

const drawn = new WeakMap();

// Draws only when the data has changed, so that a poll does not take away a selection.
export function draw(parent, data, children) {
  const text = JSON.stringify(data);
  if (drawn.get(parent) === text) return;
  drawn.set(parent, text);
  keepingFocus(parent, () => parent.replaceChildren(...children().filter(Boolean)));
}

// As `draw`, for each [key, data, children] of a list. An item that stays keeps its element.
export function drawList(list, items) {
  const old = new Map([...list.children].map((item) => [item.dataset.key, item]));
  const wanted = new Set(items.map(([key]) => key));
  for (const [key, item] of old) if (!wanted.has(key)) item.remove();
  let next = list.firstElementChild;
  for (const [key, data, children] of items) {
    const item = old.get(key) ?? element("li");
    item.dataset.key = key;
    if (item === next) next = next.nextElementSibling;
    else list.insertBefore(item, next);
    draw(item, data, children);
  }
}

// Gives the focus back to the element that had it, or to the link or button that takes its place.
function keepingFocus(parent, change) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  change();
  if (!focused) return;
  const purpose = (each) => each.href ?? each.textContent;
  const twin = [...parent.querySelectorAll("a, button")].find((each) => purpose(each) === purpose(focused));
  (focused.isConnected ? focused : twin)?.focus({ preventScroll: true });
}
