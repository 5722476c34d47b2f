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

const drawn = new WeakMap();

// Draws only when the data has changed, so that a poll does not take away focus or a selection.
export function draw(parent, data, children) {
  const key = JSON.stringify(data);
  if (drawn.get(parent) === key) return;
  drawn.set(parent, key);
  parent.replaceChildren(...children().filter(Boolean));
}
