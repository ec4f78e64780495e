// The tabs below the lanes. Each has an element, and update(state) for the selected compilation.

import { askable } from "./cache.js";
import { fill, h, patch, patiently, picker, same, say, STEPS, Turns } from "./dom.js";
import { zoomable } from "./flame.js";
import { Panes } from "./pane.js";
import { Triton } from "./triton.js";
import { Steps } from "./steps.js";
import { tunable } from "./tune.js";

function holdsNumbers(head) {
  return head.closest("table").tBodies[0].rows[0].cells[head.cellIndex].classList.contains("ci-cost");
}

/** Sorts a table by the column under `head`. */
function sortBy(head, descends) {
  const body = head.closest("table").tBodies[0];
  const value = (row) => row.cells[head.cellIndex].dataset.value ?? "";
  const isNumber = holdsNumbers(head);
  const ascending = (a, b) => (isNumber ? value(a) - value(b) : value(a).localeCompare(value(b), "en", { numeric: true }));
  body.append(...[...body.rows].sort((a, b) => (descends ? ascending(b, a) : ascending(a, b))));
  for (const other of head.parentElement.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", descends ? "descending" : "ascending");
}

/** A tab whose whole content the request handler words. */
class Listed {
  #turns = new Turns();
  /** The column and direction that the user chose, by table. */
  #orders = new WeakMap();
  #revealed = null;

  constructor(client, request) {
    Object.assign(this, { client, request });
    this.element = h(".section.listed", { onclick: ({ target }) => this.#sort(target.closest("th:has(.ci-sort)")) });
    this.zoomAgain = zoomable(this.element);
    this.tuneAgain = tunable(this.element);
    this.askAgain = askable(this.element);
  }

  /** Numbers go from the largest, and a second click reverses the order. */
  #sort(head) {
    if (!head) return;
    const was = head.getAttribute("aria-sort");
    const descends = was ? was === "ascending" : holdsNumbers(head);
    this.#orders.set(head.closest("table"), [head, descends]);
    sortBy(head, descends);
  }

  /** Opens the values of the selected node, and the fold that they lie in. */
  #reveal(key) {
    const row = [...this.element.querySelectorAll("details.ci-value")].find((each) => each.dataset.value === key);
    if (!row || key === this.#revealed) return;
    this.#revealed = key;
    for (let each = row; each; each = each.parentElement.closest("details")) each.open = true;
  }

  async update({ compilation, selection }) {
    const overtaken = this.#turns.take();
    const request = this.request(compilation);
    const answer = this.client.ask(...request).catch((error) => [say(error.message)]);
    const body = await patiently(answer, this.element, request.join(), overtaken);
    if (overtaken()) return;
    patch(this.element, body);
    this.zoomAgain();
    this.tuneAgain();
    this.askAgain(compilation);
    this.#reveal(`${compilation} ${selection?.node}`);
    for (const table of this.element.querySelectorAll("table")) {
      const [head, descends] = this.#orders.get(table) ?? [];
      if (head?.isConnected) sortBy(head, descends);
    }
  }
}

class Diff {
  #turns = new Turns();
  #before = null;
  #stage = "";

  constructor(dashboard) {
    this.dashboard = dashboard;
    this.controls = h(".heading.compare");
    this.body = h("div");
    this.element = h(".section.listed", {}, this.controls, this.body);
  }

  /** The entry to compare with: the user's choice, the one it missed, or a neighbour. */
  partner(compilation) {
    const { entries } = this.dashboard.overview;
    const own = entries.find(({ id }) => id === compilation);
    const known = (id) => entries.find((entry) => entry.id === id)?.id;
    const chosen = this.after === compilation ? known(this.#before) : null;
    if (this.dashboard.isFile) return known(own?.previous);
    const others = entries.filter((entry) => entry !== own);
    const sibling = others.find(({ previous }) => previous === compilation) ??
      others.find((entry) => entry.function === own?.function);
    return chosen ?? known(own?.previous) ?? sibling?.id;
  }

  /** The earlier entry comes first, unless the user has chosen. */
  pair(compilation) {
    const partner = this.partner(compilation);
    const position = (wanted) => this.dashboard.overview.entries.findIndex(({ id }) => id === wanted);
    const isChosen = this.after === compilation && partner === this.#before;
    return !isChosen && position(partner) > position(compilation) ? [compilation, partner] : [partner, compilation];
  }

  async update({ compilation }) {
    const overtaken = this.#turns.take();
    const before = this.partner(compilation);
    if (this.after !== compilation) this.#before = null;
    this.after = compilation;
    const [from, to] = this.pair(compilation);
    const ask = (stage) => this.dashboard.client.ask("diff", to, from, stage);
    let answer = { stages: [], body: [say(this.#nothingToCompare())] };
    if (before == null) this.body.dataset.subject = "";
    else {
      const asked = ask(this.#stage)
        .catch(() => ask(""))
        .catch((error) => ({ stages: [], body: [say(error.message)] }));
      answer = await patiently(asked, this.body, [from, to, this.#stage].join(), overtaken);
    }
    if (overtaken()) return;
    this.#showControls(from, to, answer);
    patch(this.body, answer.body);
  }

  #nothingToCompare() {
    if (this.dashboard.isFile) return "This file compares each recompile with the entry it missed. Select a recompile.";
    return this.dashboard.overview.entries.length > 1
      ? "This is not a recompile. Choose a compilation to compare it with."
      : "There is only one compilation, so there is nothing to compare.";
  }

  #showControls(before, after, { stages, stage }) {
    const { overview, isFile } = this.dashboard;
    const options = (entries) => entries.map((entry) => [entry.id, `${entry.id} ${entry.function}`]);
    const olds = options(overview.entries.filter(({ id }) => !isFile || id === before));
    const news = options(overview.entries.filter(({ id, previous }) => !isFile || previous || id === after));
    const pickBefore = (id) => {
      this.#before = id;
      this.after = after;
      this.dashboard.select({ compilation: after });
    };
    const pickStage = (name) => {
      this.#stage = name;
      this.dashboard.refresh();
    };
    const focused = [...this.controls.children].indexOf(document.activeElement);
    this.controls.hidden = overview.entries.length < 2;
    this.controls.replaceChildren(
      picker("Compare from", before == null ? [["", "choose…"], ...olds] : olds, before ?? "", pickBefore),
      h("span.dim", {}, "→"),
      picker("Compare to", news, after, (id) => this.dashboard.select({ compilation: id })),
      ...(stages.length
        ? [h("span.dim", {}, "at"), picker("Stage to compare", stages.map((name) => [name, name]), stage, pickStage)]
        : []),
    );
    this.controls.children[focused]?.focus();
  }
}

export class Tabs {
  #cameByLink = false;
  #step;

  /** `tabs` are the tabs that Python registered, in order. */
  constructor(dashboard, tabs) {
    this.dashboard = dashboard;
    const scripted = { graph: Panes, rewrites: Steps, diff: Diff, triton: Triton };
    this.tabs = new Map(
      tabs.map((tab) => {
        const { name, scope } = tab;
        const button = h("button.tab", { type: "button", role: "tab", "data-name": name, onclick: () => this.open(name) });
        const request = (compilation) => ["panel", scope === "recording" ? null : compilation, name];
        const view = name in scripted ? new scripted[name](dashboard) : new Listed(dashboard.client, request);
        return [name, { ...tab, button, view }];
      }),
    );
    // Whoever asked for a search, a check or a profile wants to see it first.
    const { counts } = dashboard.model.get("_overview");
    this.current = ["tune", "values", "profile"].find((name) => counts[name] && this.tabs.has(name)) ?? tabs[0].name;
    const names = [...new Set(tabs.map(({ group }) => group))];
    const groups = names.map((name) => {
      const buttons = [...this.tabs.values()].filter(({ group }) => group === name).map(({ button }) => button);
      const label = dashboard.panel === "dashboard" && h("span.tab-group-name", { "aria-hidden": "true" }, name);
      return h(".tab-group", { role: "none" }, label, ...buttons);
    });
    this.list = h(".tab-list", { role: "tablist", onkeydown: (event) => this.#key(event) }, ...groups);
    this.entry = h("span.end");
    this.nothing = h(".section");
    this.element = h(
      ".tabs",
      {},
      h(".tab-bar", { hidden: dashboard.panel === "graph" ? "" : null }, this.list, this.entry),
      this.nothing,
    );
  }

  close() {
    for (const { view } of this.tabs.values()) view.close?.();
  }

  /** `link` is what was clicked to get there, if not the tab itself. */
  open(name, link = null) {
    if (!this.tabs.has(name)) return;
    this.current = name;
    this.#cameByLink = this.element.contains(link);
    // A busy kernel must not hold up the tab. A link also selects, so it waits for that.
    if (!link && this.dashboard.drawn) this.update(this.dashboard.drawn);
    this.dashboard.refresh();
  }

  update(state) {
    const { compilation, contents, failure } = state;
    const counts = { ...contents?.counts, ...this.dashboard.overview.counts };
    // A step that Python selects is shown, as one that a link selects is.
    const { step } = state.selection;
    if (step != null && step !== this.#step && this.tabs.has("rewrites")) this.current = "rewrites";
    this.#step = step;
    const isHidden = (name) => this.tabs.get(name).optional && !counts[name];
    if (isHidden(this.current)) this.current = this.tabs.keys().next().value;
    const canShow = Boolean(contents) || this.tabs.get(this.current).scope === "recording";
    for (const [name, { button, view, shows_count, about }] of this.tabs) {
      const isCurrent = name === this.current;
      const [before, after] = name === "diff" && compilation != null ? view.pair(compilation) : [];
      const suffix = before != null ? `${before} → ${after}` : shows_count && counts[name]?.toLocaleString("en");
      const label = name[0].toUpperCase() + name.slice(1);
      patch(button, suffix && suffix !== "0" ? [`${label} `, ["span", { class: "ci-count" }, suffix]] : [label]);
      button.hidden = isHidden(name);
      const isEmpty = name === "diff" ? before == null : counts[name] === 0;
      button.classList.toggle("ci-vacant", isEmpty);
      button.title = isEmpty ? `${about}. Nothing to show here.` : about;
      button.setAttribute("aria-selected", isCurrent);
      button.tabIndex = isCurrent ? 0 : -1;
      view.element.hidden = !(isCurrent && canShow);
      // Most tabs are never opened, and stay out of the page.
      if (isCurrent && !view.element.parentElement) this.element.append(fill(view.element, { role: "tabpanel" }, []));
    }
    const idle = this.dashboard.call == null ? "Nothing is compiled yet." : "No compiled graph ran in this call.";
    patch(this.nothing, canShow ? [] : [say(failure?.message ?? idle)]);
    this.#showEntries(compilation);
    if (canShow) this.tabs.get(this.current).view.update(state);
    if (this.#cameByLink) this.#arrive();
  }

  /** The link is hidden with its tab, and may have stood a screen below the top of the new one. */
  #arrive() {
    this.#cameByLink = false;
    const { button } = this.tabs.get(this.current);
    button.focus({ preventScroll: true });
    for (const each of [this.element, button]) each.scrollIntoView({ block: "nearest" });
  }

  #showEntries(compilation) {
    const options = this.dashboard.overview.entries.map((entry) => [entry.id, `${entry.id} ${entry.function}`]);
    if (options.length && compilation == null) options.unshift(["", "choose a compilation"]);
    if (!same(options, this.options)) {
      this.options = options;
      const pick = (id) => this.dashboard.select({ compilation: id });
      this.entry.replaceChildren(picker("Compilation", options, "", pick));
    }
    this.entry.hidden = !options.length || this.current === "diff" || this.tabs.get(this.current).scope === "recording";
    this.entry.firstChild.value = compilation ?? "";
  }

  #key(event) {
    const buttons = [...this.list.querySelectorAll(".ci-tab:not([hidden])")];
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    event.stopPropagation();
    const next = buttons.at((buttons.indexOf(event.target) + STEPS[event.key]) % buttons.length);
    next.focus();
    next.click();
  }
}
