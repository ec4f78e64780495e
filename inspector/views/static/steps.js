// The Rewrites tab: the graph before and after one step of the compiler, and the way to any other.

import { build, h, patch, patiently, say, tool, Turns } from "./dom.js";
import { GraphView } from "./graph.js";
import { isShortcut } from "./host.js";
import { TextView } from "./text.js";

const KEYS = { ArrowLeft: -1, ArrowRight: 1 };

function idleRow(count) {
  return count ? [h("option", { disabled: "" }, `⋯ ${count} changed nothing`)] : [];
}

/** The graph on one side of a step. */
class Side {
  #view = null;

  constructor(name) {
    this.name = name;
    this.body = h(".pane-body");
    this.element = h("section.pane", { "data-side": name }, h(".pane-head", {}, h("b", {}, name)), this.body);
  }

  close() {
    this.#view?.close();
  }

  show(picture, layout, onselect) {
    const hadFocus = this.body.contains(document.activeElement);
    this.close();
    if (!picture?.boxes.length) {
      this.body.replaceChildren(build(say("No node differs.")));
      return;
    }
    const client = { ask: async () => picture, layout };
    const onfail = (text) => this.body.replaceChildren(build(say(text)));
    const view = (this.#view = new GraphView({ client, stage: this.name, onselect, onfail }));
    this.body.replaceChildren(view.element);
    if (hadFocus) this.body.closest(".ci-stepper").focus({ preventScroll: true });
    view.open("");
  }

  choose(node) {
    this.#view?.mark({ boxes: node == null ? [] : [["", node]] }, node, true);
  }
}

export class Steps {
  #turns = new Turns();
  #routes = null;
  #shown = null;
  #number = 0;
  #part = 0;
  #source = null;

  constructor(dashboard) {
    Object.assign(this, { dashboard, client: dashboard.client });
    const pick = ({ target }) => this.#go(Number(target.value));
    this.slider = h("input", { type: "range", min: 0, "aria-label": "Step", oninput: pick });
    this.list = h("select.step-list", { size: 2, "aria-label": "Steps", onchange: pick });
    this.position = h("span.dim.position");
    this.says = h(".says", { "aria-live": "polite" });
    this.pager = h("span.pager");
    this.notes = h(".section.step-notes");
    this.sides = [new Side("before"), new Side("after")];
    this.chosen = h(".caption");
    this.code = h(".step-code");
    this.sourceBody = h(".pane-body");
    this.sourceName = h("span.dim.size");
    this.sourcePane = h("section.pane", {}, h(".pane-head", {}, h("b", {}, "source"), this.sourceName), this.sourceBody);
    this.stepper = h(
      ".stepper",
      { tabindex: -1, onkeydown: (event) => this.#key(event) },
      h(
        ".section",
        {},
        h(".step-bar", {}, tool("◀", "Previous step", () => this.#go(this.#number - 1)), this.slider, tool("▶", "Next step", () => this.#go(this.#number + 1)), this.position, this.pager),
        this.says,
      ),
      h(".step-row.step-graphs", {}, this.list, ...this.sides.map(({ element }) => element)),
      this.chosen,
      h(".step-row.step-texts", {}, this.code, this.sourcePane),
      this.notes,
    );
    this.nothing = h(".section");
    this.element = h("div", {}, this.nothing, this.stepper);
  }

  close() {
    for (const each of [...this.sides, this.#source]) each?.close();
  }

  #go(step) {
    if (step < 0 || step > Number(this.slider.max)) return;
    // Another key may come before this step is drawn.
    this.#number = step;
    this.dashboard.select({ call: this.dashboard.call, compilation: this.compilation, step });
  }

  #key(event) {
    if (!(event.key in KEYS) || event.target === this.slider || isShortcut(event)) return;
    event.preventDefault();
    event.stopPropagation();
    this.#go(this.#number + KEYS[event.key]);
  }

  async update({ compilation, contents, selection }) {
    const overtaken = this.#turns.take();
    const ask = (...request) => patiently(this.client.ask(...request), this.nothing, request.join(), overtaken);
    try {
      const routes = await ask("steps", compilation);
      if (overtaken()) return;
      const isSame = compilation === this.compilation;
      Object.assign(this, { compilation, contents });
      if (routes !== this.#routes) this.#list(routes);
      const number = selection.step ?? (isSame ? Math.min(this.#number, this.slider.max) : 0);
      if (!isSame || number !== this.#shown?.number) this.#part = 0;
      const route = routes.findLast(({ first, steps }) => first <= number && steps.length);
      if (!route) throw new Error(routes.length ? "No step changed this graph." : "This compilation has no two graphs with steps between them.");
      this.#number = this.slider.value = this.list.value = number;
      const answer = await ask("step", compilation, number, this.#part);
      if (overtaken()) return;
      patch(this.nothing, []);
      this.stepper.hidden = false;
      if (answer !== this.#shown?.answer) this.#draw(route, number, answer);
    } catch (error) {
      if (overtaken()) return;
      patch(this.nothing, [say(error.message)]);
      this.stepper.hidden = true;
    }
  }

  #list(routes) {
    this.#routes = routes;
    this.slider.max = routes.reduce((sum, { steps }) => sum + steps.length, 0) - 1;
    this.list.replaceChildren(
      ...routes.map(({ name, first, steps, idle }) =>
        h(
          "optgroup",
          { label: name },
          ...steps.flatMap(([title, before], index) => [
            ...idleRow(before),
            h("option", { value: first + index, title }, `${first + index + 1}. ${title}`),
          ]),
          ...(steps.length || idle ? idleRow(idle) : [h("option", { disabled: "" }, "⋯ no change")]),
        ),
      ),
    );
  }

  #draw(route, number, answer) {
    const { compilation } = this;
    const part = this.#part;
    this.#shown = { number, answer };
    this.position.textContent = `Step ${number + 1} of ${Number(this.slider.max) + 1} · ${route.stages}`;
    this.slider.setAttribute("aria-valuetext", this.list.selectedOptions[0].textContent);
    this.#reveal(this.list.selectedOptions[0]);
    patch(this.says, [answer.says]);
    patch(this.code, [answer.code]);
    patch(this.notes, route.notes);
    this.chosen.replaceChildren();
    this.#page(answer.parts);
    for (const [index, side] of this.sides.entries()) {
      const layout = (key) => this.client.layout(key, compilation, number, part);
      side.show(answer.sides[index], layout, (node) => this.#choose(side, node, answer.sides[index]));
    }
    this.#light(answer.lines);
  }

  // scrollIntoView would move the notebook as well.
  #reveal(option) {
    const [row, view] = [option, this.list].map((each) => each.getBoundingClientRect());
    if (row.top < view.top || row.bottom > view.bottom) this.list.scrollTop += row.top - view.top - view.height / 2;
  }

  /** A pass may change more than two pictures can hold. */
  #page(parts) {
    const turn = (by) => {
      this.#part = (this.#part + by + parts) % parts;
      this.dashboard.refresh();
    };
    const focused = [...this.pager.children].indexOf(document.activeElement);
    const controls = [tool("‹", "Previous part of this step", () => turn(-1)), h("span.dim", {}, `part ${this.#part + 1} of ${parts}`), tool("›", "Next part of this step", () => turn(1))];
    this.pager.replaceChildren(...(parts > 1 ? controls : []));
    if (focused >= 0) (this.pager.children[focused] ?? this.slider).focus({ preventScroll: true });
  }

  #choose(side, node, { nodes, boxes }) {
    for (const each of this.sides) each.choose(each === side ? node : null);
    const { lines, steps } = nodes[node];
    const code = h("code", {}, boxes.find((box) => box.node === node && box.kind !== "stub")?.hint ?? node);
    this.chosen.replaceChildren(code, steps ? " was made by " : " has not been changed by any step.", steps ? build(steps) : "");
    this.#light(lines);
  }

  #light(lines) {
    const { client, compilation, contents } = this;
    const kept = (name) => contents.files.find((file) => file.name === name);
    const file = lines.map(([name]) => kept(name)).find(Boolean) ?? contents.files[0];
    this.sourcePane.hidden = !file;
    if (!file) return;
    if (this.#source?.host.file !== file.name || this.#source.host.compilation !== compilation) {
      this.#source?.close();
      const onselect = (_, line) => {
        this.dashboard.tabs.open("graph", this.sourceBody);
        this.dashboard.select({ call: this.dashboard.call, compilation, file: file.name, line });
      };
      this.#source = new TextView({ ...file, client, compilation, stage: "source", file: file.name, page: contents.page, onselect });
      this.sourceName.textContent = file.label;
      this.sourceBody.replaceChildren(this.#source.element);
    }
    const own = lines.filter(([name]) => name === file.name).map(([, line]) => [line, line]);
    this.#source.mark(own, false);
  }
}
