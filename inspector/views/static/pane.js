// The linked panes: each shows the source or a stage, and all follow one selection.

import { build, h, patch, patiently, picker, same, say, STEPS, tool, Turns } from "./dom.js";
import { GraphView } from "./graph.js";
import { TextView } from "./text.js";

// A narrower pane has no room for its stage's name beside its tools.
const NARROWEST = 280;

class Pane {
  #view = null;
  #searches = new Turns();
  #focus = null;
  /** The user's choice of text or graph, by stage. */
  #textual = new Map();

  constructor(panes, shows) {
    this.panes = panes;
    this.shows = shows;
    this.head = h(".pane-head");
    this.notice = h(".notice", { role: "status" });
    this.body = h(".pane-body");
    this.caption = h(".caption");
    this.matches = h(".matches");
    this.query = h("input.query", {
      type: "search",
      placeholder: "name, op, module or type",
      "aria-label": "Find a node",
      oninput: () => this.#search(),
    });
    this.finder = h(".finder", { hidden: "", onkeydown: (e) => this.#finderKey(e) }, this.query, this.matches);
    this.element = h("section.pane", { onkeydown: (e) => this.#key(e) }, this.head, this.finder, this.notice, this.body, this.caption);
  }

  close() {
    this.#view?.close();
  }

  focus() {
    this.#view.focus();
  }

  /** For a new revision, which may have other shares, badges and links in the same picture. */
  repaint() {
    this.#view.repaint();
  }

  #key(event) {
    if (event.key === "Backspace" && event.target !== this.query && this.#view.leave?.()) event.preventDefault();
  }

  show(shows, notice = "") {
    const { contents } = this.panes;
    const hadFocus = [...this.head.children].indexOf(document.activeElement);
    this.close();
    this.shows = this.element.dataset.shows = shows;
    this.finder.hidden = true;
    const stage = contents.stages.find(({ name }) => name === shows);
    const names = this.panes.names().map((name) => [name, name]);
    const parts = stage ? this.#showStage(stage, notice) : this.#showSource();
    this.head.replaceChildren(
      picker("What this pane shows", names, shows, (name) => this.show(name)),
      ...parts.filter(Boolean),
      this.panes.resizer(this) ?? "",
    );
    this.head.children[hadFocus]?.focus();
    this.notice.textContent = notice;
    this.body.replaceChildren(this.#view.element);
    this.#apply(false);
    this.panes.explain();
  }

  #showStage(stage, failure) {
    const { client, compilation } = this.panes;
    const textual = Boolean(failure) || (this.#textual.get(stage.name) ?? stage.textual) || !stage.drawable;
    // A statement of a fused kernel leads back to a node of an earlier stage.
    const onselect = (node, _, earlier) => this.panes.select({ stage: earlier ?? stage.name, node }, this);
    const host = { client, compilation, stage: stage.name, onselect };
    this.#view = textual
      ? new TextView({ ...host, file: "", length: stage.length, start: stage.start, page: this.panes.contents.page })
      : new GraphView({ ...host, onfail: (text) => this.show(stage.name, `${text} The graph is shown as text instead.`) });
    const flip = () => {
      this.#textual.set(stage.name, !textual);
      this.show(stage.name);
    };
    return [
      h("span.dim.size", {}, stage.drawable ? stage.size : ""),
      stage.note && tool("note", build(stage.note).textContent, () => patch(this.notice, this.notice.textContent ? [] : stage.note.slice(2))),
      stage.drawable && tool("search", "Search", () => this.#toggleFinder()),
      stage.drawable && tool(textual ? "graph" : "text", `Show as ${textual ? "graph" : "text"}`, flip),
    ];
  }

  #showSource() {
    const { client, compilation, contents } = this.panes;
    const file = contents.files.find(({ name }) => name === this.file) ?? contents.files[0];
    this.file = file.name;
    this.#view = new TextView({
      ...file,
      client,
      compilation,
      stage: "source",
      file: file.name,
      page: contents.page,
      onselect: (_, line) => this.panes.select({ file: file.name, line }, this),
    });
    const files = contents.files.map(({ name, label }) => [name, label]);
    const open = (name) => {
      this.file = name;
      this.show("source");
    };
    return [files.length > 1 ? picker("File", files, file.name, open) : null, h("span.dim.size", {}, files.length > 1 ? "" : file.label)];
  }

  /** `focus` is the request handler's answer for the selected node or line, or null. */
  mark(focus, stay) {
    this.#focus = focus;
    const file = focus?.lines[0]?.[0];
    const isKept = this.panes.contents.files.some(({ name }) => name === file);
    if (this.shows === "source" && isKept && file !== this.file) {
      this.file = file;
      this.show("source");
    } else this.#apply(stay);
  }

  forget() {
    this.#focus = null;
  }

  #apply(stay) {
    const focus = this.#focus;
    const marks = focus?.marks[this.shows];
    this.#view.retry?.();
    this.caption.textContent = marks?.caption ?? "";
    if (this.shows === "source") {
      const lines = (focus?.lines ?? []).filter(([file]) => file === this.file);
      this.#view.mark(lines.map(([, line]) => [line, line]), stay);
    } else if (this.#view instanceof TextView) this.#view.mark(marks?.spans ?? [], stay, marks?.body);
    else this.#view.mark(marks, focus?.stage === this.shows ? focus.node : null, stay);
  }

  #toggleFinder() {
    this.finder.hidden = !this.finder.hidden;
    if (this.finder.hidden) return;
    this.query.select();
    this.query.focus();
    this.#search();
  }

  async #search() {
    const overtaken = this.#searches.take();
    const query = this.query.value.trim();
    this.matches.replaceChildren();
    if (!query) return;
    const { client, compilation } = this.panes;
    const { total, matches, failure } = await client
      .ask("search", compilation, this.shows, query)
      .catch((error) => ({ total: 0, matches: [], failure: error.message }));
    if (overtaken()) return;
    const go = (node) => {
      this.#closeFinder();
      this.focus();
      this.panes.select({ stage: this.shows, node }, null);
    };
    const summary = total > matches.length ? `The first ${matches.length} of ${total}` : `${total || "None"} found`;
    this.matches.replaceChildren(
      ...matches.map(([node, title, where]) =>
        h("button.match", { type: "button", onclick: () => go(node) }, h("b", {}, title), " ", h("span.dim", {}, where)),
      ),
      h(".dim.found", { role: "status" }, failure ?? summary),
    );
  }

  #closeFinder() {
    this.finder.hidden = true;
    this.head.querySelector('[title="Search"]').focus({ preventScroll: true });
  }

  async #finderKey(event) {
    const stops = [this.query, ...this.matches.querySelectorAll("button")];
    if (!["Escape", "ArrowDown", "ArrowUp"].includes(event.key) && !(event.key === "Enter" && event.target === this.query)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape") this.#closeFinder();
    else if (event.key !== "Enter") stops[stops.indexOf(event.target) + STEPS[event.key]]?.focus();
    else {
      await this.#search();
      this.matches.querySelector("button")?.click();
    }
  }
}

export class Panes {
  #panes = [];
  #turns = new Turns();
  #origin = null;
  #focus = null;
  #shown = null;
  #target = null;
  /** What stands below the panes while nothing is selected. */
  #hint = null;
  /** How many panes fit. */
  #room = 3;

  constructor(dashboard) {
    this.dashboard = dashboard;
    this.client = dashboard.client;
    this.notices = h(".section");
    this.row = h(".panes");
    this.details = h(".section.focus", { "aria-live": "polite" });
    this.element = h("div", {}, this.notices, this.row, this.details);
    this.resizes = new ResizeObserver(() => this.#fitPanes());
    this.resizes.observe(this.row);
  }

  #fitPanes() {
    const room = Math.min(3, Math.max(1, Math.floor(this.row.offsetWidth / NARROWEST)));
    if (!this.row.offsetWidth || room === this.#room) return;
    const wasDefault = this.#isDefault();
    this.#room = room;
    if (!this.contents) return;
    this.#arrange(wasDefault ? this.contents.panes : this.#panes.map(({ shows }) => shows));
  }

  /** With room for one, the graph stays; with room for two, the source too. */
  #fitting(names) {
    return this.#room === 1 && names.length > 1 ? [names[1]] : names.slice(0, this.#room);
  }

  #isDefault() {
    return this.contents && same(this.#panes.map(({ shows }) => shows), this.#fitting(this.contents.panes));
  }

  #arrange(names) {
    for (const pane of this.#panes) pane.close();
    this.#panes = this.#fitting(names).map((shows, index) => Object.assign(this.#panes[index] ?? new Pane(this), { shows }));
    this.#lay();
  }

  close() {
    this.resizes.disconnect();
    for (const pane of this.#panes) pane.close();
  }

  names() {
    return [...(this.contents.files.length ? ["source"] : []), ...this.contents.stages.map(({ name }) => name)];
  }

  select(target, origin) {
    this.#origin = origin;
    this.dashboard.select({ call: this.dashboard.call, compilation: this.compilation, ...target });
  }

  /** The button that makes three panes of two, or two of three. */
  resizer(pane) {
    const count = this.#panes.length;
    const unused = this.names().findLast((name) => !this.#panes.some(({ shows }) => shows === name));
    const rearrange = (panes) => {
      this.#panes = panes;
      this.#lay();
    };
    if (count === 3) {
      return tool("×", "Close this pane", () => {
        pane.close();
        rearrange(this.#panes.filter((other) => other !== pane));
      });
    }
    if (pane !== this.#panes.at(-1) || count >= this.#room) return null;
    return tool("+", "Add a pane", () => rearrange([...this.#panes, new Pane(this, unused ?? pane.shows)]));
  }

  #lay() {
    this.row.replaceChildren(...this.#panes.map(({ element }) => element));
    for (const pane of this.#panes) {
      pane.show(pane.shows);
      if (this.#focus) pane.mark(this.#focus, false);
    }
  }

  /** The panes keep their stages from one compilation to the next, where they can. */
  #adopt(compilation, contents) {
    const before = this.contents && this.#panes.map(({ shows }) => shows);
    const wasDefault = this.#isDefault();
    Object.assign(this, { compilation, contents });
    const names = this.names();
    const keeps = before?.length && !wasDefault && before.every((name) => names.includes(name));
    const wanted = keeps ? before : contents.panes;
    this.#focus = this.#target = null;
    for (const pane of this.#panes) pane.forget();
    patch(this.notices, contents.notices);
    this.row.hidden = this.details.hidden = !wanted.length;
    const focused = this.#panes.find(({ body }) => body.contains(document.activeElement));
    this.#arrange(wanted);
    focused?.focus();
  }

  async update({ compilation, contents, selection, anew }) {
    const overtaken = this.#turns.take();
    const shown = [compilation, contents.stages, contents.files, contents.notices];
    if (!same(shown, this.#shown)) this.#adopt(compilation, contents);
    else if (this.revision !== this.client.revision) for (const pane of this.#panes) pane.repaint();
    this.#shown = shown;
    // The selected call, just above, may show the same error.
    const told = this.dashboard.called?.querySelector(".ci-failure")?.textContent;
    for (const each of this.notices.querySelectorAll(".ci-failure")) each.hidden = each.textContent === told;
    const { stage, node, file, line } = selection;
    const origin = this.#origin;
    this.#origin = null;
    const target = [stage, node, file, line];
    const isSame = !anew && same(target, this.#target);
    if (isSame && this.revision === this.client.revision) return;
    this.revision = this.client.revision;
    let focus = null;
    let hint = "Click a line, a node or a kernel to follow it through every stage.";
    const ask = (...request) => patiently(this.client.ask(...request), this.details, request.join(), overtaken);
    try {
      if (node != null) focus = { ...(await ask("node", compilation, stage, node)), stage, node };
      else if (line != null) focus = await ask("line", compilation, file, line);
      else this.details.dataset.subject = "";
    } catch (error) {
      hint = error.message;
    }
    if (overtaken()) return;
    if (focus?.elsewhere && !isSame) {
      this.dashboard.select({ ...selection, compilation: focus.elsewhere });
      return;
    }
    this.#target = target;
    this.#focus = focus;
    if (!isSame && !origin && this.names().includes(stage) && !this.#panes.some(({ shows }) => shows === stage)) {
      (this.#panes[1] ?? this.#panes[0]).show(stage);
    }
    for (const pane of isSame ? [] : this.#panes) pane.mark(focus, pane === origin);
    this.#hint = focus ? null : hint;
    if (focus) patch(this.details, [focus.details]);
    else this.explain();
  }

  /** Shows the hint, with the notes of the stages on show. */
  explain() {
    if (!this.#hint) return;
    const shown = this.contents.stages.filter(({ name, note }) => note && this.#panes.some(({ shows }) => shows === name));
    const notes = new Map(shown.map(({ note }) => [JSON.stringify(note), note]));
    patch(this.details, [say(this.#hint), ...notes.values()]);
  }
}
