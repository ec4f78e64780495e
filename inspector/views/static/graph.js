// One group of a stage, drawn where Graphviz placed it.

import { Unanswered } from "./client.js";
import { h, STEPS, svg, tool, Turns } from "./dom.js";
import { isShortcut } from "./host.js";

const MARGIN = 14;
// Below this scale the labels cannot be read, so a wide graph starts out scrolling instead.
const SMALLEST_AT_FIRST = 0.78;

/** Shows a box's share of the call's time. */
function shade(element, heat = 0) {
  element.style.setProperty("--ci-heat", heat);
  element.querySelector(".ci-share")?.remove();
  const x = element.querySelector("rect").getAttribute("width") - 3;
  if (heat >= 0.005) element.append(svg("text.share", { x, y: -2 }, `${Math.round(100 * heat)}%`));
}

export class GraphView {
  #turns = new Turns();
  #stop = () => {};
  #drawn = [];
  #marks = [];
  #chosen = null;
  #group = null;
  #layout = null;
  #scale = 1;
  #zoomed = false;

  /** `host` has client, compilation, stage, onselect(node) and onfail(text). */
  constructor(host) {
    this.host = host;
    this.trail = h("nav.trail", { "aria-label": "Open groups" });
    this.canvas = h(".canvas", {
      onwheel: (event) => this.#wheel(event),
      onpointerdown: (event) => this.#drag(event),
      onkeydown: (event) => this.#key(event),
    });
    this.wait = h(".wait", { hidden: "" }, "Laying out… ", tool("stop", "Stop the layout", () => this.#stop()));
    const zoom = h(
      ".zoom",
      {},
      tool("−", "Zoom out", () => this.#zoom(0.8)),
      tool("+", "Zoom in", () => this.#zoom(1.25)),
      tool("fit", "Fit the graph", () => this.#fit()),
    );
    this.element = h(".graph", {}, this.trail, this.canvas, this.wait, zoom);
    this.resizes = new ResizeObserver(() => this.#zoomed || this.#frame());
    this.resizes.observe(this.element);
  }

  close() {
    this.#turns.take();
    this.#stop();
    this.resizes.disconnect();
  }

  /** Lights the boxes in `marks`, and opens the group that holds them unless told to `stay`. */
  async mark(marks, chosen, stay) {
    this.#marks = marks?.boxes ?? [];
    this.#chosen = chosen;
    const own = this.#marks.find(([, name]) => name === chosen);
    const wanted = own?.[0] ?? (stay ? null : this.#commonGroup()) ?? this.#group ?? "";
    if (wanted !== this.#group) await this.open(wanted);
    else this.#light(true);
    const target = this.#drawn.find(({ element }) => element.classList.contains("ci-chosen"));
    if (target && this.canvas.contains(document.activeElement)) this.#moveTo(target.element);
  }

  focus() {
    this.canvas.querySelector('[tabindex="0"]')?.focus({ preventScroll: true });
  }

  async repaint() {
    const { client, compilation, stage } = this.host;
    const [drawn, group] = [this.#drawn, this.#group];
    if (!this.wait.hidden || !drawn.length) return;
    const picture = await client.ask("graph", compilation, stage, group).catch(() => null);
    for (const [index, { element }] of picture ? drawn.entries() : []) shade(element, picture.boxes[index]?.heat);
  }

  #moveTo(element) {
    this.canvas.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
    element.setAttribute("tabindex", 0);
    element.focus({ preventScroll: true });
  }

  #commonGroup() {
    if (!this.#marks.length) return null;
    if (this.#marks.some(([group]) => group === this.#group)) return this.#group;
    let common = this.#marks[0][0];
    while (!this.#marks.every(([group]) => group.startsWith(common))) {
      common = common.replace(/\d+\.$/, "");
    }
    return common;
  }

  async open(group) {
    const overtaken = this.#turns.take();
    const { client, compilation, stage } = this.host;
    const drawn = this.#layout && this.#group;
    this.#stop();
    this.#group = group;
    this.wait.hidden = false;
    try {
      const picture = await client.ask("graph", compilation, stage, group);
      if (overtaken()) return;
      const { answer, stop } = client.layout(picture.layout, compilation, stage, group);
      this.#stop = stop;
      const layout = await answer;
      if (overtaken()) return;
      this.wait.hidden = true;
      this.#draw(picture, layout);
    } catch (error) {
      if (overtaken()) return;
      if (error instanceof Unanswered) {
        this.#group = drawn;
        this.wait.hidden = true;
        if (!this.#layout) this.canvas.replaceChildren(h("p.message.section", {}, error.message));
      } else this.host.onfail(error.message);
    }
  }

  #draw({ trail, boxes }, layout) {
    const hadFocus = this.element.contains(document.activeElement);
    this.#layout = layout;
    this.#zoomed = false;
    this.#drawn = boxes.map((box, index) => ({ box, element: this.#box(box, layout.boxes[index]) }));
    for (const { box, element } of this.#drawn) shade(element, box.heat);
    const arrow = `ci-arrow-${Math.random().toString(36).slice(2)}`;
    const edges = layout.edges.map(([tail, head, d]) => {
      const stub = boxes[tail].kind === "stub" || boxes[head].kind === "stub";
      return svg(stub ? "path.edge.far" : "path.edge", { d, "marker-end": `url(#${arrow})` });
    });
    const size = `${layout.width + 2 * MARGIN} ${layout.height + 2 * MARGIN}`;
    this.picture = svg(
      "svg",
      { viewBox: `${-MARGIN} ${-MARGIN} ${size}`, role: "group", "aria-label": `${this.host.stage} graph` },
      svg(
        "marker",
        { id: arrow, orient: "auto", overflow: "visible", markerUnits: "userSpaceOnUse" },
        svg("path.arrow", { d: "M0,-3.2L6.5,0L0,3.2z" }),
      ),
      ...edges,
      ...this.#drawn.map(({ element }) => element),
    );
    this.canvas.replaceChildren(this.picture);
    this.trail.hidden = trail.length < 2;
    this.trail.replaceChildren(
      ...trail.map(([id, label], index) =>
        index === trail.length - 1
          ? h("b", { "aria-current": "location" }, label)
          : h("button.link", { type: "button", onclick: () => this.open(id) }, label),
      ),
    );
    this.#drawn[0]?.element.setAttribute("tabindex", 0);
    this.#frame();
    if (hadFocus) this.focus();
  }

  #box(box, [x, y, width, height]) {
    const isStub = box.kind === "stub";
    const middle = width / 2;
    return svg(
      `g.box.${box.kind}.${box.mark ?? ""}`,
      {
        transform: `translate(${x},${y})`,
        role: "button",
        tabindex: -1,
        "aria-label": [box.title, ...box.lines].join(", "),
        "data-node": isStub ? null : box.node,
        "data-group": box.group,
        onclick: () => this.#activate(box),
      },
      svg("title", {}, box.hint ?? ""),
      box.kind === "group" && svg("rect.stack", { x: 3.5, y: 3.5, width, height, rx: 9 }),
      svg("rect", { width, height, rx: 9 }),
      svg(isStub ? "text" : "text.title", { x: middle, y: isStub ? 12.5 : 18 }, box.title),
      ...box.lines.map((line, index) => svg("text", { x: middle, y: 32 + 13 * index }, line)),
    );
  }

  #activate(box) {
    if (this.dragged) return;
    if (box.group) this.open(box.group);
    else this.host.onselect(box.node);
  }

  #light(reveal) {
    const names = new Set(this.#marks.map(([, name]) => name));
    const groups = [...new Set(this.#marks.map(([group]) => group))];
    let target = null;
    for (const { box, element } of this.#drawn) {
      if (box.kind === "stub") continue;
      const lit = box.group ? groups.some((id) => id.startsWith(box.group)) : names.has(box.node);
      const chosen = lit && box.node === this.#chosen;
      element.classList.toggle("ci-lit", lit);
      element.classList.toggle("ci-chosen", chosen);
      if (box.node) element.setAttribute("aria-pressed", chosen);
      if (chosen || (lit && !target)) target = element;
    }
    if (reveal && target) this.#reveal(target);
  }

  // scrollIntoView would move the notebook as well.
  #reveal(element) {
    const box = element.getBoundingClientRect();
    const view = this.canvas.getBoundingClientRect();
    if (box.top < view.top || box.bottom > view.bottom) {
      this.canvas.scrollTop += (box.top + box.bottom - view.top - view.bottom) / 2;
    }
    if (box.left < view.left || box.right > view.right) {
      this.canvas.scrollLeft += (box.left + box.right - view.left - view.right) / 2;
    }
  }

  #fitting() {
    const { width, height } = this.#layout;
    return [
      (this.canvas.offsetWidth - 16) / (width + 2 * MARGIN),
      (this.canvas.offsetHeight - 2) / (height + 2 * MARGIN),
    ];
  }

  #frame() {
    if (!this.#layout || !this.canvas.offsetWidth) return;
    const [across, down] = this.#fitting();
    const whole = Math.min(across, down);
    this.#resize(Math.min(1.1, whole >= SMALLEST_AT_FIRST ? whole : Math.min(1, Math.max(across, SMALLEST_AT_FIRST))));
    // An input that no operation reads can lie far to one side, with nothing else in view.
    const working = this.#layout.boxes.filter((_, index) => ["op", "group"].includes(this.#drawn[index].box.kind));
    const boxes = working.length ? working : this.#layout.boxes;
    const [x, , width] = boxes.reduce((a, b) => (b[1] < a[1] - 8 ? b : a), boxes[0] ?? [0, 0, 0]);
    this.canvas.scrollTo((x + width / 2 + MARGIN) * this.#scale - this.canvas.clientWidth / 2, 0);
    this.#light(true);
  }

  #fit() {
    if (!this.#layout) return;
    this.#zoomed = true;
    this.#resize(Math.min(1.1, ...this.#fitting()));
  }

  #resize(scale) {
    this.#scale = scale;
    this.picture.style.width = `${(this.#layout.width + 2 * MARGIN) * scale}px`;
    this.picture.style.height = `${(this.#layout.height + 2 * MARGIN) * scale}px`;
  }

  /** Keeps the point under the pointer, or the middle of the view, where it is. */
  #zoom(factor, event) {
    if (!this.#layout) return;
    const view = this.canvas.getBoundingClientRect();
    const x = event?.clientX ?? (view.left + view.right) / 2;
    const y = event?.clientY ?? (view.top + view.bottom) / 2;
    const before = this.picture.getBoundingClientRect();
    this.#zoomed = true;
    this.#resize(Math.min(3, Math.max(0.05, this.#scale * factor)));
    const after = this.picture.getBoundingClientRect();
    this.canvas.scrollLeft += after.left + ((x - before.left) / before.width) * after.width - x;
    this.canvas.scrollTop += after.top + ((y - before.top) / before.height) * after.height - y;
  }

  #wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.#zoom(Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 150), event);
  }

  #drag(down) {
    this.dragged = false;
    const onScrollbar = down.target === this.canvas &&
      (down.offsetX > this.canvas.clientWidth || down.offsetY > this.canvas.clientHeight);
    if (down.button || down.pointerType !== "mouse" || onScrollbar) return;
    const { scrollLeft, scrollTop } = this.canvas;
    const ended = new AbortController();
    const move = (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      this.dragged ||= Math.hypot(dx, dy) > 4;
      if (this.dragged) this.canvas.scrollTo(scrollLeft - dx, scrollTop - dy);
    };
    const up = () => {
      ended.abort();
      // The click that ends a drag comes next, and must not select.
      setTimeout(() => (this.dragged = false));
    };
    window.addEventListener("pointermove", move, { signal: ended.signal });
    window.addEventListener("pointerup", up, { signal: ended.signal });
  }

  /** Goes up one group, and says whether there was one. */
  leave() {
    const isInside = Boolean(this.#group);
    if (isInside) this.open(this.#group.replace(/\d+\.$/, ""));
    return isInside;
  }

  #key(event) {
    if (isShortcut(event)) return;
    const index = this.#drawn.findIndex(({ element }) => element === event.target);
    const next = this.#drawn[index + STEPS[event.key]];
    if (event.key in STEPS && index >= 0) {
      if (next) {
        this.#moveTo(next.element);
        this.#reveal(next.element);
      }
    } else if (["Enter", " "].includes(event.key) && index >= 0) this.#activate(this.#drawn[index].box);
    else if (["+", "=", "-"].includes(event.key)) this.#zoom(event.key === "-" ? 0.8 : 1.25);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }
}
