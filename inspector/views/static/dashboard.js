// The whole dashboard, or the part of it that the model's `_panel` names.

import { Client, Unanswered } from "./client.js";
import { fill, h, patch, same, say, STEPS, Turns } from "./dom.js";
import { claimKeys, goToNextCell, insertCell, onKernelEnd } from "./host.js";
import { Tabs } from "./tabs.js";

const PANELS = {
  dashboard: { parts: ["summary", "findings", "lanes"], shows: () => true },
  live: { parts: ["summary", "findings", "lanes", "tunings"] },
  summary: { parts: ["summary"] },
  findings: { parts: ["findings"] },
  calls: { parts: ["lanes"] },
  stages: { shows: (tab) => tab.with_stages },
};
const WHEN_EMPTY = { findings: "No findings.", calls: "No compiled function was called." };

export class Dashboard {
  #turns = new Turns();
  /** The default selection follows a live recording until the user starts to look around. */
  #pinned = null;

  constructor(model) {
    this.model = model;
    this.trouble = h(".section.trouble", { role: "alert" });
    this.client = new Client(model, (text) => {
      this.trouble.textContent = text;
      this.element?.classList.toggle("ci-gone", this.client.isGone);
      if (!text) this.refresh(true);
    });
    this.panel = model.get("_panel");
    this.isFile = Boolean(model.isFile);
    const { parts = [], shows } = PANELS[this.panel] ?? { shows: (tab) => tab.name === this.panel };
    this.parts = new Map(parts.map((name) => [name, h(`.section.${name}`)]));
    this.called = this.parts.has("lanes") && this.panel !== "live" ? h(".section.called") : null;
    this.tabs = shows && new Tabs(this, model.get("_overview").tabs.filter(shows));
    const pin = () => (this.#pinned ??= this.overview.default.compilation ? this.overview.default : null);
    this.element = h(
      ".root.dashboard",
      {
        "data-panel": this.panel,
        onclick: (event) => this.#click(event),
        onkeydown: (event) => this.#key(event),
      },
      this.trouble,
      ...this.parts.values(),
      this.called,
      this.tabs && fill(this.tabs.element, { onpointerdown: pin, onfocusin: pin }, []),
    );
    this.listeners = {
      "msg:custom": this.client.receive,
      "change:_overview": () => this.#showOverview(true),
      "change:selection": () => this.refresh(),
      comm_live_update: () => this.client.checkConnection(),
    };
    this.releaseKeys = claimKeys(this.element);
    this.releaseKernel = onKernelEnd(model, () => this.client.kernelEnded());
    for (const [name, listener] of Object.entries(this.listeners)) model.on(name, listener);
    this.#showOverview(false);
  }

  close() {
    for (const [name, listener] of Object.entries(this.listeners)) this.model.off(name, listener);
    this.releaseKeys();
    this.releaseKernel();
    this.tabs?.close();
  }

  select(selection) {
    const given = Object.fromEntries(Object.entries(selection).filter(([, value]) => value != null));
    if (same(given, this.model.get("selection"))) {
      // The user may have scrolled or walked away from it since.
      this.refresh(true);
      return;
    }
    this.model.set("selection", given);
    // With the kernel gone, what was fetched can still be shown.
    if (!this.client.isGone) this.model.save_changes();
  }

  #showOverview(isUpdate) {
    const before = this.overview;
    this.overview = this.model.get("_overview");
    if (isUpdate) this.client.forgetCalls();
    const isRevised = this.client.revise(this.overview.revision);
    for (const [name, element] of this.parts) {
      const trees = this.overview[name];
      patch(element, trees.length || !WHEN_EMPTY[this.panel] ? trees : [say(WHEN_EMPTY[this.panel])]);
    }
    const { entries, counts } = this.overview;
    const isEmpty = !entries.length && !Object.values(counts).some(Boolean);
    if (this.tabs) this.tabs.element.hidden = this.panel === "dashboard" && isEmpty;
    const showsHits = this.tabs?.current === "cache";
    if (isRevised || showsHits || !same([before.default, before.entries], [this.overview.default, entries])) this.refresh();
    else this.#press();
  }

  /** `anew` reveals the selection even if it has not changed. */
  async refresh(anew = false) {
    if (!this.tabs && !this.called) return;
    const overtaken = this.#turns.take();
    const selection = this.model.get("selection") ?? {};
    const isBlank = selection.call == null && selection.compilation == null;
    let { call, compilation } = isBlank ? (this.#pinned ?? this.overview.default) : selection;
    call ??= this.overview.entries.find(({ id }) => id === compilation)?.call;
    const state = { selection, anew };
    let called = null;
    this.element.classList.add("ci-busy");
    try {
      if (call != null && (this.called || compilation == null)) called = await this.client.ask("call", call);
      compilation ??= called?.compilation;
      if (compilation != null) state.contents = await this.client.ask("compilation", compilation);
    } catch (error) {
      state.failure = error;
    }
    if (overtaken()) return;
    this.element.classList.remove("ci-busy");
    if (state.failure instanceof Unanswered && this.drawn) {
      this.tabs?.update(this.drawn);
      return;
    }
    this.drawn = { ...state, anew: false, compilation };
    Object.assign(this, { call, compilation, segment: called?.segment });
    if (this.called) patch(this.called, called?.body ?? state.contents?.causes ?? []);
    this.#press();
    this.tabs?.update({ ...state, compilation });
  }

  #press() {
    for (const button of this.element.querySelectorAll("[data-call], [data-entry]")) {
      const { call, entry } = button.dataset;
      button.setAttribute("aria-pressed", call ? Number(call) === this.segment : entry === this.compilation);
    }
  }

  #click({ target }) {
    const { select, tab, copy } = target.closest("[data-select], [data-copy]")?.dataset ?? {};
    if (copy) this.#copy(target, copy);
    if (target.matches(".ci-action")) this.#offer(target, target.parentElement.dataset.cell);
    if (!select || this.panel === "live") return;
    if (tab) this.tabs?.open(tab, target);
    if (select !== "{}") this.select(JSON.parse(select));
  }

  async #offer(button, source) {
    if (insertCell(this.model, source)) {
      button.textContent = "Added below this cell";
      // The notebook draws the new cell in its next frame.
      requestAnimationFrame(() => goToNextCell(this.element));
      return;
    }
    // Only JupyterLab lets an output add a cell. Elsewhere the code is opened, and copied if possible.
    const fold = button.closest(".ci-proof").querySelector(".ci-fold");
    fold.open = true;
    getSelection().selectAllChildren(fold.lastElementChild);
    const isCopied = await navigator.clipboard?.writeText(source).then(() => true, () => false);
    button.textContent = isCopied ? "Copied: paste it into a new cell" : "Copy the code below into a new cell";
  }

  async #copy(button, text) {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
      button.addEventListener("blur", () => (button.textContent = "Copy"), { once: true });
    } catch {
      // Without permission to use the clipboard, select the text instead.
      getSelection().selectAllChildren(button.previousElementSibling);
    }
  }

  #key(event) {
    const segments = [...this.element.querySelectorAll("button.ci-segment")];
    const index = segments.indexOf(event.target);
    if (index >= 0 && event.key in STEPS) {
      const next = segments[index + STEPS[event.key]];
      next?.focus();
      next?.click();
    } else if (event.key === "Escape" && event.target.closest(".ci-panes")) {
      this.select({ call: this.call, compilation: this.compilation });
    } else return;
    event.preventDefault();
    event.stopPropagation();
  }
}
