// Asking the request handler, over the widget's messages.

import { isConnected } from "./host.js";

const MOST_REMEMBERED = 400;
// A layout may take 20 s by itself.
const PATIENCE_SECONDS = 25;
const GONE = "The kernel that made this has stopped. Run the cell again to explore it.";
const SILENT = `The kernel has not answered for ${PATIENCE_SECONDS} s. It may be busy: this will fill in when it does.`;

/** The request was sound, but the kernel did not take it up. */
export class Unanswered extends Error {}

export class Client {
  #model;
  #waiting = new Map();
  #answers = new Map();
  #layouts = new Map();
  #revision;
  // Every view of a widget hears every reply.
  #name = Math.random().toString(36).slice(2);
  #sent = 0;

  #trouble = "";
  #hasEnded = false;

  /** `ontrouble(text)` hears why requests go unanswered, and "" once they no longer do. */
  constructor(model, ontrouble) {
    this.#model = model;
    this.ontrouble = ontrouble;
    this.receive = ({ ticket, answer, error }) => {
      const waiter = this.#waiting.get(ticket);
      this.#waiting.delete(ticket);
      clearTimeout(waiter?.timer);
      this.#report("");
      if (error) waiter?.reject(new Error(error));
      else waiter?.resolve(answer);
    };
  }

  get revision() {
    return this.#revision;
  }

  get isGone() {
    return this.#trouble === GONE;
  }

  #report(trouble) {
    if (trouble === this.#trouble) return;
    this.#trouble = trouble;
    this.ontrouble(trouble);
  }

  #giveUp(trouble) {
    for (const { reject, timer } of this.#waiting.values()) {
      clearTimeout(timer);
      reject(new Unanswered(trouble));
    }
    this.#waiting.clear();
    this.#report(trouble);
  }

  checkConnection() {
    if (this.#hasEnded || !isConnected(this.#model)) this.#giveUp(GONE);
  }

  kernelEnded() {
    this.#hasEnded = true;
    this.#giveUp(GONE);
  }

  /** For requests whose answers were dropped on the way. */
  askAgain() {
    for (const [ticket, { request }] of this.#waiting) this.#model.send({ ticket, request });
  }

  /** Forgets the answers of another revision. Says whether it was another. */
  revise(revision) {
    if (revision === this.#revision) return false;
    this.#revision = revision;
    this.#answers.clear();
    const opening = this.#model.get("_opening");
    if (opening?.revision === revision) {
      for (const [request, answer] of opening.answers) {
        if (request[0] === "layout") this.#layouts.set(request[1], answer);
        else this.#answers.set(JSON.stringify(request), Promise.resolve(answer));
      }
    }
    return true;
  }

  ask(...request) {
    const key = JSON.stringify(request);
    if (!this.#answers.has(key)) {
      if (this.#answers.size > MOST_REMEMBERED) {
        this.#answers.delete(this.#answers.keys().next().value);
      }
      const { answer } = this.#send(request);
      answer.catch(() => this.#answers.delete(key));
      this.#answers.set(key, answer);
    }
    return this.#answers.get(key);
  }

  /** A call's facts count the calls like it, and a cache its hits. These grow without a new revision. */
  forgetCalls() {
    for (const key of this.#answers.keys()) {
      if (key.startsWith('["call"') || key === '["panel",null,"cache"]') this.#answers.delete(key);
    }
  }

  /** Gives the promised layout, and a function that stops it. */
  layout(key, ...where) {
    if (this.#layouts.has(key)) return { answer: this.#layouts.get(key), stop() {} };
    const { ticket, answer } = this.#send(["layout", key, ...where]);
    answer.then((layout) => this.#layouts.set(key, layout), () => {});
    const stop = () => {
      if (!this.#waiting.has(ticket)) return;
      this.#model.send({ stop: ticket });
      this.receive({ ticket, error: "The layout was stopped." });
    };
    return { answer, stop };
  }

  #send(request) {
    const ticket = `${this.#name}-${++this.#sent}`;
    const timer = setTimeout(() => this.#giveUp(SILENT), PATIENCE_SECONDS * 1000);
    const answer = new Promise((resolve, reject) => this.#waiting.set(ticket, { resolve, reject, timer, request }));
    try {
      this.#model.send({ ticket, request });
      this.checkConnection();
    } catch {
      this.#giveUp(GONE);
    }
    return { ticket, answer };
  }
}
