// The entry point in an HTML file: a stand-in for the widget's model that answers from a table.

import { Dashboard } from "./dashboard.js";

const MOST_MATCHES = 30;

async function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function byRequest(pairs) {
  return new Map(pairs.map(([request, answer]) => [JSON.stringify(request), answer]));
}

class FileModel {
  isFile = true;
  #listeners = new Map();
  #parts = new Map();

  constructor({ overview, answers, layouts }) {
    this.values = { _panel: "dashboard", _overview: overview, selection: {} };
    this.common = byRequest(answers);
    this.layouts = layouts;
  }

  get(name) {
    return this.values[name];
  }

  set(name, value) {
    this.values[name] = value;
    this.#listeners.get(`change:${name}`)?.();
  }

  on(name, listener) {
    this.#listeners.set(name, listener);
  }

  save_changes() {}

  async send({ ticket, request }) {
    if (request) this.#listeners.get("msg:custom")({ ticket, ...(await this.#reply(request)) });
  }

  async #reply(request) {
    const [kind, name, stage, query] = request;
    if (kind === "layout") return this.layouts[name];
    if (kind === "search") return { answer: search((await this.#reply(["index", name, stage])).answer, query) };
    const key = JSON.stringify(request);
    const answer = this.common.get(key) ?? (await this.#part(name))?.get(key);
    return answer ? { answer } : { error: "This is not included in the saved file." };
  }

  #part(name) {
    const script = [...document.querySelectorAll("script[data-part]")].find(({ dataset }) => dataset.part === name);
    if (script && !this.#parts.has(name)) this.#parts.set(name, unpack(script).then(byRequest));
    return this.#parts.get(name);
  }
}

/** The same search as the request handler's. */
function search(index, query) {
  const whole = query.toLowerCase();
  const words = whole.split(/\s+/);
  const rank = ([name, title]) => 2 * (name.toLowerCase() !== whole) + (title.toLowerCase() !== whole);
  const found = index.filter((row) => words.every((word) => row[3].includes(word)));
  return { total: found.length, matches: found.sort((a, b) => rank(a) - rank(b)).slice(0, MOST_MATCHES) };
}

const fileModel = new FileModel(await unpack(document.getElementById("common")));
document.querySelector("main").replaceChildren(new Dashboard(fileModel).element);
