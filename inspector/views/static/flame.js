// Zooming a flame chart. Its bars place themselves from the window that `--from` and `--span` give.

const NARROWEST_SECONDS = 1e-5;

function parse(text) {
  return ["from", "span"].map((name) => Number(text.match(new RegExp(`--${name}:\\s*([^;]+)`))[1]));
}

/** Lets the chart in `panel` be zoomed, and returns what zooms it again after a live update. */
export function zoomable(panel) {
  const chart = () => panel.querySelector(".ci-flame");
  let chosen = null;
  const show = (from, span) => {
    chosen = { from, span, subject: panel.dataset.subject };
    chart().style.setProperty("--from", from);
    chart().style.setProperty("--span", span);
  };
  const scroll = (event) => {
    const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!event.target.closest(".ci-flame") || !(event.ctrlKey || event.metaKey || isSideways)) return;
    event.preventDefault();
    const [from, span] = parse(chart().getAttribute("style"));
    const [, whole] = parse(chart().dataset.whole);
    const box = chart().getBoundingClientRect();
    const factor = isSideways ? 1 : Math.exp(event.deltaY / 300);
    const next = Math.min(Math.max(span * factor, NARROWEST_SECONDS), whole);
    const shift = ((event.clientX - box.left) * (span - next) + event.deltaX * span) / box.width;
    show(Math.min(Math.max(from + shift, 0), whole - next), next);
  };
  panel.addEventListener("wheel", scroll, { passive: false });
  panel.addEventListener("click", ({ target }) => {
    const wanted = target.closest("[data-window]")?.dataset.window;
    if (wanted) show(...parse(wanted));
  });
  return () => {
    if (chart() && chosen && chosen.subject === panel.dataset.subject) show(chosen.from, chosen.span);
  };
}
