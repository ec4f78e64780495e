// The Triton tab: one launch, with a pane for each level of its code. Every level cites lines of the
// Triton source, so a choice in any pane is a set of those lines.

import { h, patch, patiently, picker, same, say, Turns } from "./dom.js";
import { TextView } from "./text.js";

const HINT = "Click a line in any pane to follow it through the others.";

/** Sorted line numbers as [first, last] runs. */
function runs(lines) {
  const found = [];
  for (const line of lines) {
    if (found.at(-1)?.[1] === line - 1) found.at(-1)[1] = line;
    else found.push([line, line]);
  }
  return found;
}

/** The launch to show. A forward node also reaches its gradient's kernels, so its own side comes first. */
function follow(launches, reached, before, stage = "") {
  const isBackward = (name) => name.startsWith("backward");
  const candidates = [before, ...launches.keys()].filter((index) => reached[index]);
  const ownSide = candidates.find((index) => isBackward(launches[index].stage) === isBackward(stage));
  return ownSide ?? candidates[0] ?? Math.max(before, 0);
}

export class Triton {
  #turns = new Turns();
  #panes = [];
  #launches = [];
  #index = 0;
  /** The answer about the launch on show, and the selection that was last followed. */
  #launch = null;
  #followed = null;
  #picked = null;

  constructor(dashboard) {
    this.dashboard = dashboard;
    this.chooser = h(".heading");
    this.head = h("div");
    this.grid = h(".levels", { onkeydown: (event) => this.#key(event) });
    this.details = h(".section.focus", { "aria-live": "polite" });
    this.element = h(".triton", {}, h(".section", {}, this.chooser, this.head), this.grid, this.details);
  }

  close() {
    for (const { view } of this.#panes) view.close();
    this.#panes = [];
  }

  async update({ compilation, selection, anew }) {
    const overtaken = this.#turns.take();
    const { client } = this.dashboard;
    const { stage, node, file, line } = selection;
    const followed = [compilation, stage, node, file, line];
    const isSame = !anew && this.#picked == null && same(followed, this.#followed);
    if (isSame && this.revision === client.revision) return;
    const ask = (...request) => patiently(client.ask(...request), this.head, request.join(), overtaken);
    try {
      const launches = await ask("panel", compilation, "triton");
      let focus = null;
      if (node != null) focus = await ask("node", compilation, stage, node);
      else if (line != null) focus = await ask("line", compilation, file, line);
      const reached = launches.map((each) => focus?.marks[each.stage]?.boxes.some(([, name]) => name === each.node));
      const before = this.#followed?.[0] === compilation && this.#index < launches.length ? this.#index : -1;
      const index = this.#picked ?? follow(launches, reached, before, stage);
      const launch = await ask("triton", compilation, "launch", index);
      const origins = await Promise.all(launch.levels.map(({ code }) => client.ask("triton", compilation, "origins", code)));
      if (overtaken()) return;
      const isShown = before === index && same(launch, this.#launch);
      this.#followed = followed;
      this.#picked = null;
      this.revision = client.revision;
      this.#showLaunches(launches, index);
      patch(this.head, [...(focus && !reached[index] ? [say("The selection is not in a Triton kernel.")] : []), ...launch.head]);
      if (!isShown) this.#show(compilation, launch, origins);
      for (const { view } of this.#panes) view.retry();
      if (!(isSame && isShown)) this.#light(reached[index] ? this.#statements(focus, launches[index]) : []);
    } catch (error) {
      if (overtaken()) return;
      this.#followed = this.#launch = this.#picked = null;
      this.close();
      this.grid.hidden = this.details.hidden = true;
      patch(this.head, [say(error.message)]);
    }
  }

  /** The lines of the source that compute what is selected. A whole kernel is one long span. */
  #statements({ marks }, { stage }) {
    const { offset, levels } = this.#launch;
    if (offset == null || !levels.length) return [];
    const lines = marks[stage].spans.filter(([first, last]) => first === last).map(([line]) => line - offset);
    return [...new Set(lines)].filter((line) => line > 0 && line <= levels[0].length);
  }

  #showLaunches(launches, index) {
    if (!same(launches, this.#launches)) {
      const options = launches.map(({ label }, each) => [each, label]);
      this.chooser.replaceChildren(picker("Kernel", options, index, (value) => this.#pick(Number(value))));
    }
    this.#launches = launches;
    this.#index = this.chooser.firstChild.value = index;
  }

  /** The variants of a multi-kernel share a node, so the selection alone cannot say which to show. */
  #pick(index) {
    const { stage, node } = this.#launches[index];
    const { call, compilation } = this.dashboard;
    this.#picked = index;
    this.dashboard.select({ call, compilation, stage, node });
  }

  #show(compilation, launch, origins) {
    this.close();
    this.#launch = launch;
    this.#panes = launch.levels.map(({ level, name, about, code, length }, index) => {
      const cites = level === "triton" ? Array.from({ length }, (_, row) => [row + 1]) : origins[index];
      const ask = (...request) => this.dashboard.client.ask("triton", compilation, "text", code, request.at(-1));
      const onselect = (_, line) => this.#light(cites[line - 1], view);
      const view = new TextView({ client: { ask }, stage: name, length, start: 1, page: launch.page, onselect });
      const count = h("span.lit-count");
      const head = h(".pane-head", {}, h("b", {}, name), h("span.dim", { title: about }, about), count);
      return { view, cites, count, level, element: h(".pane", { "data-level": level }, head, h(".pane-body", {}, view.element)) };
    });
    this.grid.replaceChildren(...this.#panes.map(({ element }) => element));
    this.grid.hidden = !this.#panes.length;
    this.details.hidden = false;
  }

  /** Lights what comes from `lines` of the source. The pane `origin` was clicked, and stays put. */
  #light(lines, origin) {
    for (const { view, cites, count, level } of this.#panes) {
      const lit = cites.flatMap((cited, row) => (cited.some((line) => lines.includes(line)) ? [row + 1] : []));
      // A constant that was hoisted to the top says less about a line than its work does.
      const spans = runs(lit);
      const longest = spans.reduce((best, span) => (span[1] - span[0] >= best[1] - best[0] ? span : best), spans[0]);
      view.mark(spans.length ? [level === "triton" ? spans[0] : longest, ...spans] : [], view === origin);
      const size = lit.length ? `${lit.length.toLocaleString("en")} ${lit.length > 1 ? "lines" : "line"} highlighted` : "no matching lines";
      count.textContent = lines.length ? size : "";
    }
    const { whole, lines: told } = this.#launch;
    const own = lines.map((line) => told[line]).filter((tree, index, all) => tree && all.findIndex((other) => same(tree, other)) === index);
    const heading = ["b", {}, `${lines.length > 1 ? "Lines" : "Line"} ${lines.join(", ")} of the Triton source`];
    const hint = this.#panes.length ? [say(HINT)] : [];
    patch(this.details, [...(lines.length ? [heading] : hint), ...(own.length ? own : [whole])]);
  }

  #key(event) {
    if (event.key !== "Escape") return;
    event.preventDefault();
    event.stopPropagation();
    this.#light([]);
  }
}
