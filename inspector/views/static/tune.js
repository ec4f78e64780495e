// The Tune tab's slider and its choice of trial. Python has written every state, and these show one.

/** Makes the tunings inside `element` answer. Call what it gives after their content has changed. */
export function tunable(element) {
  /** By card: the slider's stop, and the trial that was clicked since. */
  const states = new WeakMap();

  function show(card) {
    const slider = card.querySelector(".ci-calls");
    const { stop = slider.getAttribute("value"), trial } = states.get(card) ?? {};
    slider.value = stop;
    for (const each of card.querySelectorAll("[data-stop]")) each.hidden = each.dataset.stop !== stop;
    slider.setAttribute("aria-valuetext", card.querySelector(`b[data-stop="${stop}"]`).textContent);
    const { winner } = card.querySelector(`[data-winner][data-stop="${stop}"]`).dataset;
    const shown = trial ?? winner;
    for (const each of card.querySelectorAll("[data-details]")) {
      each.hidden = each.dataset.details !== shown;
      each.classList.toggle("ci-winner", each.dataset.details === winner && winner !== "0");
    }
    for (const each of card.querySelectorAll("[data-trial]")) {
      each.classList.toggle("ci-winner", each.dataset.trial === winner);
      each.setAttribute("aria-current", each.dataset.trial === shown);
    }
  }

  function change(target, state) {
    const card = target.closest(".ci-tuning");
    states.set(card, { ...states.get(card), ...state });
    show(card);
  }

  element.addEventListener("input", ({ target }) => {
    if (target.matches(".ci-calls")) change(target, { stop: target.value, trial: undefined });
  });
  element.addEventListener("click", ({ target }) => {
    const trial = target.closest("[data-trial]")?.dataset.trial;
    if (trial) change(target, { trial });
  });
  return () => {
    for (const card of element.querySelectorAll(".ci-tuning")) show(card);
  };
}
