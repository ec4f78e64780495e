// Asking the request handler, over the widget's messages.

const MOST_REMEMBERED = 400;

export class Client {
  #model;
  #waiting = new Map();
  #answers = new Map();
  #layouts = new Map();
  #revision;
  // Every view of a widget hears every reply.
  #name = Math.random().toString(36).slice(2);
  #sent = 0;

  constructor(model) {
    this.#model = model;
    this.receive = ({ ticket, answer, error }) => {
      const waiter = this.#waiting.get(ticket);
      this.#waiting.delete(ticket);
      if (error) waiter?.reject(new Error(error));
      else waiter?.resolve(answer);
    };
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

  /** The facts about a call count the calls like it, which grow without a new revision. */
  forgetCalls() {
    for (const key of this.#answers.keys()) {
      if (key.startsWith('["call"')) this.#answers.delete(key);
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
    const answer = new Promise((resolve, reject) => this.#waiting.set(ticket, { resolve, reject }));
    this.#model.send({ ticket, request });
    return { ticket, answer };
  }
}
