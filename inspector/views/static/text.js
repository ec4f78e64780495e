// Highlighted text. Only the pages near the viewport are asked for and kept in the document.

import { build, h, say } from "./dom.js";

const ROW = 20;
// Inductor names every value that a kernel computes tmp0, tmp1 and so on.
const ARITHMETIC = /\btmp(_acc)?\d|extern_kernels\./;

export class TextView {
  #pages = new Map();
  #spans = [];
  #gaps;
  #wanted;

  /** `host` has client, compilation, stage, file, length, gaps, start, page, onselect(node, line, stage). */
  constructor(host) {
    this.host = host;
    this.#wanted = host.start;
    this.#gaps = host.gaps ?? [];
    this.sheet = h(".sheet", {
      style: `height:${this.#rowsThrough(host.length) * ROW + 8}px;--ci-digits:${String(host.length).length}`,
    });
    this.element = h(
      ".text",
      {
        tabindex: 0,
        role: "group",
        "aria-label": `${host.stage} text`,
        onscroll: () => this.#load(),
        onclick: (event) => getSelection().isCollapsed && this.#pick(event.target.closest(".ci-row")),
        onkeydown: (event) => this.#key(event),
      },
      this.sheet,
    );
    this.resizes = new ResizeObserver(() => this.#load());
    this.resizes.observe(this.element);
  }

  close() {
    this.resizes.disconnect();
  }

  focus() {
    this.element.focus({ preventScroll: true });
  }

  /** A stage's text is fixed, and only the source gains marks. */
  repaint() {
    if (this.host.stage !== "source") return;
    for (const [number, element] of this.#pages) this.#fill(number, element);
  }

  /** Lights the lines of `spans` and, unless told to `stay`, scrolls to them or to a kernel's `body`. */
  mark(spans, stay, body) {
    const line = body ?? spans[0]?.[0];
    this.element.classList.toggle("ci-in-kernel", body != null);
    this.#spans = spans;
    this.#light();
    const top = this.element.scrollTop / ROW;
    const bottom = top + this.element.clientHeight / ROW;
    const row = this.#rowsAbove(line);
    const isSeen = this.#wanted == null && row >= top && row + 2 < bottom;
    if (spans.length && !stay && !isSeen) this.#wanted = this.#lineAt(Math.max(row - 4, 0));
    this.alignAt = stay ? null : line;
    if (!stay) this.cursor = line;
    this.#load();
  }

  /** Each gap, a run of source lines that are not kept, takes one row. */
  #rowsAbove(line) {
    return this.#gaps.reduce((rows, [first, last]) => rows - Math.max(Math.min(last, line) - first, 0), line - 1);
  }

  #rowsThrough(line) {
    return line && this.#rowsAbove(line) + 1;
  }

  #lineAt(row) {
    return this.#gaps.reduce((line, [first, last]) => (line > first ? line + last - first : line), Math.floor(row) + 1);
  }

  #load() {
    const { clientHeight } = this.element;
    // A hidden element cannot scroll; the resize observer calls again once it shows.
    if (!clientHeight) return;
    if (this.#wanted != null) this.element.scrollTop = this.#rowsAbove(this.#wanted) * ROW;
    this.#wanted = null;
    const { page, length } = this.host;
    const first = Math.floor((this.#lineAt(this.element.scrollTop / ROW) - 1) / page);
    const end = Math.min(this.#lineAt((this.element.scrollTop + clientHeight) / ROW + 1), length - 1);
    const last = Math.floor(end / page);
    for (const [number, element] of this.#pages) {
      if (number < first - 1 || number > last + 1) {
        element.remove();
        this.#pages.delete(number);
      }
    }
    for (let number = first; number <= last; number++) {
      if (!this.#pages.has(number)) this.#fetch(number);
    }
    this.#align();
  }

  /** Asks again for the pages that never came. */
  retry() {
    for (const [number, element] of this.#pages) {
      if (!("failed" in element.dataset)) continue;
      element.remove();
      this.#fetch(number);
    }
  }

  #fetch(number) {
    const { page, length } = this.host;
    const [top, bottom] = [number * page, Math.min((number + 1) * page, length)].map((line) => this.#rowsThrough(line));
    const style = `top:${top * ROW}px;height:${(bottom - top) * ROW}px`;
    const element = h(".page", { style }, h(".waiting"));
    this.#pages.set(number, element);
    this.sheet.append(element);
    this.#fill(number, element);
  }

  async #fill(number, element) {
    const { client, compilation, stage, file, page } = this.host;
    try {
      const answer = await client.ask("text", compilation, stage, file, number);
      element.replaceChildren(
        ...answer.lines.map((tokens, index) => this.#row(number * page + index + 1, tokens, answer)).filter(Boolean),
      );
    } catch (error) {
      if (element.querySelector(".ci-row")) return;
      element.replaceChildren(build(say(error.message)));
      element.dataset.failed = "";
    }
    this.sheet.style.width = `${Math.max(element.scrollWidth, this.sheet.offsetWidth)}px`;
    this.#light();
    this.#align();
  }

  #row(line, tokens, { targets, badges, heat, owners }) {
    const [first, last] = this.#gaps.find(([from, to]) => from <= line && line <= to) ?? [];
    if (first) {
      const title = "Only the functions that this graph comes from are recorded.";
      const count = `${last - first + 1} ${last > first ? "lines" : "line"} left out`;
      return line === first && h(".row.gap", { title }, h("span.gutter", {}, "⋯"), h("span.comment", {}, count));
    }
    const chips = [
      heat[line] >= 0.005 && h("span.chip.share", { title: "Its share of the call's time" }, `${Math.round(100 * heat[line])}%`),
      line in badges && h("span.chip.eager", {}, badges[line]),
    ].filter(Boolean);
    return h(
      `.row.${line in targets ? "mapped" : ""}.${ARITHMETIC.test(tokens.flat().join(" ")) ? "arithmetic" : ""}`,
      {
        "data-line": line,
        "data-stage": owners?.[line]?.[0],
        "data-node": owners?.[line]?.[1] ?? (targets[line] || null),
        style: line in heat ? `--ci-heat:${heat[line]}` : null,
      },
      h("span.gutter", {}, String(line)),
      ...tokens.map((token) => (typeof token === "string" ? token : h(`span.${token[0]}`, {}, token[1]))),
      chips.length > 0 && h("span.badges", {}, ...chips),
    );
  }

  #light() {
    for (const row of this.sheet.querySelectorAll(".ci-row")) {
      const line = Number(row.dataset.line);
      row.classList.toggle("ci-lit", this.#spans.some(([first, last]) => first <= line && line <= last));
    }
  }

  /** Scrolls a deep indent out of the way, so that a narrow pane shows code and not blanks. */
  #align() {
    const row = this.sheet.querySelector(`[data-line="${this.alignAt}"]`);
    if (!row) return;
    this.alignAt = null;
    const indent = row.textContent.slice(row.dataset.line.length).search(/\S/);
    const digit = row.firstChild.offsetWidth / (String(this.host.length).length + 3);
    const overflows = row.textContent.length * digit > this.element.clientWidth;
    this.element.scrollLeft = overflows && indent > 8 ? (indent - 2) * digit : 0;
  }

  #pick(row) {
    if (!row?.classList.contains("ci-mapped")) return;
    this.cursor = Number(row.dataset.line);
    this.host.onselect(row.dataset.node, this.cursor, row.dataset.stage);
  }

  #key(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    const from = this.cursor ?? this.#lineAt(this.element.scrollTop / ROW) - 1;
    const own = this.sheet.querySelector(`[data-line="${from}"]`)?.dataset.node;
    const row = [...this.sheet.querySelectorAll(".ci-mapped")]
      .filter(({ dataset }) => (dataset.line - from) * step > 0 && !(own && dataset.node === own))
      .sort((a, b) => (a.dataset.line - b.dataset.line) * step)[0];
    if (!row) return;
    event.preventDefault();
    event.stopPropagation();
    this.#pick(row);
    const bottom = this.#rowsThrough(this.cursor) * ROW;
    const offset = bottom - this.element.scrollTop;
    if (offset < 2 * ROW || offset > this.element.clientHeight - 2 * ROW) {
      this.element.scrollTop = bottom - this.element.clientHeight / 2;
    }
  }
}
