// Building elements. A tree is [tag, attributes, ...children]; strings only ever become text.

const SVG = "http://www.w3.org/2000/svg";

export function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

function prefixed(names) {
  return names.filter(Boolean).map((name) => `ci-${name}`).join(" ") || null;
}

/** h("button.tool", {onclick}, "text"): classes get our prefix. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  return fill(element, { class: prefixed(classes), ...attributes }, children);
}

export function svg(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(SVG, tag);
  return fill(element, { class: prefixed(classes), ...attributes }, children);
}

export function tool(label, hint, onclick) {
  return h("button.tool", { type: "button", title: hint, "aria-label": hint, onclick }, label);
}

export function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const [tag, attributes, ...children] = tree;
  return fill(document.createElement(tag), attributes, children.map(build));
}

/** Makes the children of `parent` match `trees` in place, so a live update keeps focus and clicks. */
export function patch(parent, trees) {
  trees.forEach((tree, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(build(tree));
    else if (typeof tree === "string" && old.nodeType === Node.TEXT_NODE) old.data = tree;
    else if (typeof tree === "string" || old.localName !== tree[0]) old.replaceWith(build(tree));
    else {
      const [, attributes, ...children] = tree;
      for (const name of old.getAttributeNames()) {
        if (!(name in attributes) && !["open", "aria-pressed"].includes(name)) {
          old.removeAttribute(name);
        }
      }
      fill(old, attributes, []);
      patch(old, children);
    }
  });
  while (parent.childNodes.length > trees.length) parent.lastChild.remove();
}

export function say(text) {
  return ["p", { class: "ci-message" }, text];
}

// Most answers come at once, so a word about waiting shows only after a pause.
const PAUSE_MS = 700;

/** Awaits `answer`. If it is slow, what `element` shows of something else gives way to a notice. */
export async function patiently(answer, element, subject, overtaken) {
  const isOther = () => !overtaken() && element.dataset.subject !== subject;
  const timer = setTimeout(() => {
    if (!isOther()) return;
    element.dataset.subject = "";
    patch(element, [say("Waiting for the kernel…")]);
  }, PAUSE_MS);
  const found = await answer.finally(() => clearTimeout(timer));
  if (!overtaken()) element.dataset.subject = subject;
  return found;
}

/** A <select> of [value, label] pairs. */
export function picker(hint, options, value, onpick) {
  const select = h(
    "select.picker",
    { "aria-label": hint, title: hint, onchange: () => onpick(select.value) },
    ...options.map(([each, label]) => h("option", { value: each }, label)),
  );
  select.value = value;
  return select;
}

/** Lets an async method see that a later call has overtaken it. */
export class Turns {
  #latest = 0;

  take() {
    const mine = ++this.#latest;
    return () => mine !== this.#latest;
  }
}

export const STEPS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };

export function same(one, other) {
  return JSON.stringify(one) === JSON.stringify(other);
}
