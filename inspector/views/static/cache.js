// The Cache tab's maps of sizes, and its answer to a typed shape. Python has written the rest.

import { patch } from "./dom.js";
import { judge, LARGEST, links, sizeMaps, TRIED } from "./sizes.js";

const MOST_MAPS = 4;
const MOST_LANES = 12;
const MOST_GRID = 9;
const MOST_NEEDS = 4;
const MOST_REASONS = 12;

function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const named = classes.length ? { class: classes.map((name) => `ci-${name}`).join(" ") } : {};
  return [tag || "div", { ...named, ...attributes }, ...children.filter(Boolean)];
}

/** Text in which code stands in backticks. */
function prose(selector, text) {
  return el(selector, {}, ...text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", {}, part) : part)));
}

function listed(items, most = MOST_NEEDS) {
  const shown = items.length > most + 1 ? [...items.slice(0, most), `${items.length - most} more conditions hold`] : items;
  return shown.length > 1 ? `${shown.slice(0, -1).join(", ")} and ${shown.at(-1)}` : shown[0];
}

class BadInput extends Error {}

function wholeNumber(word, noun) {
  const shown = `“${word.length > 20 ? `${word.slice(0, 20)}…` : word}”`;
  if (!/^-?\d+$/.test(word)) throw new BadInput(`${shown} is not a whole number.`);
  if (Math.abs(Number(word)) > LARGEST) throw new BadInput(`${shown} is too large a ${noun}.`);
  return Number(word);
}

/** Takes `4, 8`, `(4, 8)`, `4x8`, `[4 8]`, `torch.Size([4, 8])`, and `()` for no dimensions. */
function parseShape(text) {
  const inside = text.replace(/^torch\.Size/, "").replace(/^[([\s]+|[)\]\s]+$/g, "");
  // Python writes `(4,)`, and a comma at the end is also how a longer shape is typed.
  const bare = inside.replace(/(\d)\s*[,x×]$/, "$1");
  const words = bare ? bare.split(/\s*,\s*|(?<=\d)\s*[x×]\s*(?=-?\d)|\s+/) : [];
  if (words.includes("")) throw new BadInput("A size is missing beside a comma.");
  if (words.length > 64) throw new BadInput("A tensor has at most 64 dimensions.");
  const sizes = words.map((word) => wholeNumber(word, "size"));
  if (sizes.some((size) => size < 0)) throw new BadInput("A size cannot be negative.");
  return sizes;
}

/** What is typed into a card, by name, and what is wrong with it. */
function typedIn(card) {
  const typed = new Map();
  const problems = [];
  for (const input of card.querySelectorAll(".ci-shape")) {
    const { name, kind } = input.dataset;
    const text = input.value.trim();
    input.removeAttribute("aria-invalid");
    try {
      if (text) typed.set(name, kind === "tensor" ? parseShape(text) : wholeNumber(text, "number"));
    } catch (error) {
      if (!(error instanceof BadInput)) throw error;
      input.setAttribute("aria-invalid", "true");
      const advice = kind === "tensor" ? ` Type its sizes with commas between them, ${input.placeholder}.` : "";
      problems.push(`\`${name}\`: ${error.message}${advice}`);
    }
  }
  return { typed, problems };
}

const fits = ({ failure, layout }) => !failure && !layout;
const isCertain = (verdict) => fits(verdict) && !verdict.needs.length && !verdict.doubts.length;

/** The outcome, which is `hit`, `miss`, `depends` or `unknown`; the entries that may serve; and a sentence. */
function conclude(cache, verdicts) {
  const fitting = verdicts.filter(fits);
  const certain = fitting.findIndex(isCertain);
  const chosen = cache.isOrdered && certain >= 0 ? fitting.slice(0, certain + 1) : fitting;
  const names = chosen.map(({ id }) => `\`${id}\``);
  const isOpen = chosen.some(({ doubts }) => doubts.length);
  const otherwise = cache.hasUnseen ? "an entry that was not seen may serve it, or else the call" : "the call";
  if (!chosen.length) {
    const subject = verdicts.some(({ failure, layout }) => layout && !failure) ? "contiguous tensors of this shape" : "it";
    if (cache.hasUnseen) return ["unknown", chosen, `None of these entries serves ${subject}. One that was not seen may.`];
    return ["miss", chosen, `No entry serves ${subject}, so the call ${cache.onMiss}.`];
  }
  if (isOpen) return ["unknown", chosen, `The result is uncertain. The entry may be ${names.join(" or ")}.`];
  if (chosen.every(isCertain)) {
    if (chosen.length > 1) return ["depends", chosen, `${listed(names, 99)} fit. The one that ran last serves it.`];
    return ["hit", chosen, `Entry ${names[0]} serves it${cache.hasUnseen ? ", unless one that was not seen comes first" : ""}.`];
  }
  const ending = certain >= 0 ? "" : ` Otherwise ${otherwise} ${cache.onMiss}.`;
  if (chosen.length === 1) return ["depends", chosen, `Entry ${names[0]} serves it if ${listed(chosen[0].needs)}.${ending}`];
  return ["depends", chosen, `It depends on more than was typed: ${names.join(" or ")} serves it.${ending}`];
}

function reason(verdict, chosen) {
  const { failure, layout, needs, doubts } = verdict;
  if (failure) return failure;
  if (layout) return `fits the sizes, but not a contiguous tensor: it needs \`${layout}\``;
  if (!chosen.includes(verdict)) return "fits too, but comes later";
  if (doubts.length) return `cannot be checked: ${listed(doubts)}`;
  return needs.length ? `serves it if ${listed(needs)}` : "fits";
}

function answer(cache, typed) {
  const verdicts = cache.rows.map((entry) => judge(cache, entry, typed));
  const [concluded, chosen, told] = conclude(cache, verdicts);
  const outcome = cache.mayBeSkipped ? "unknown" : concluded;
  const sentence = cache.mayBeSkipped ? `Unless dynamo has given up on this code: ${told}` : told;
  const telling = verdicts.length > MOST_REASONS ? [...chosen, ...verdicts.filter((each) => !chosen.includes(each))] : verdicts;
  const reasons = telling.slice(0, MOST_REASONS).map((verdict) => {
    const sign = chosen.includes(verdict) ? (isCertain(verdict) ? "✓" : "?") : fits(verdict) ? "·" : "✕";
    return el("li", {}, el("span.sign", { "aria-hidden": "true" }, sign), prose("span", `\`${verdict.id}\` ${reason(verdict, chosen)}`));
  });
  if (telling.length > MOST_REASONS) reasons.push(el("li.dim", {}, `… and ${telling.length - MOST_REASONS} more`));
  const assumed = `This assumes that ${cache.hasStrides ? "the tensors are contiguous, and that " : ""}everything without a column is unchanged.`;
  const tone = { hit: "hit", miss: "recompile" }[outcome] ?? "plain";
  const trees = [
    prose(`p.outcome.${tone}`, cache.isCleared ? `Before it was cleared: ${sentence}` : sentence),
    el("ul.reasons", {}, ...reasons),
    el("p.dim.legend", {}, assumed),
  ];
  return { outcome, ids: chosen.map(({ id }) => id), trees };
}

function rangeName({ first, last }) {
  const [low, high] = [first, last].map((size) => size.toLocaleString("en"));
  return first === last ? low : last === Infinity ? `${low} and up` : `${low}–${high}`;
}

function someOf({ sizes }) {
  return sizes.slice(0, 3).join(", ") + (sizes.length > 3 ? ", …" : "");
}

/** A stretch of a lane. A click types its first size. */
function stretch(selector, axis, size, label, text, more = []) {
  return el(`button.stretch.${selector}`, { type: "button", "data-try": JSON.stringify([[axis, size], ...more]), "aria-label": label, title: label }, text);
}

function lanes({ axes, entries, ranges }, isTyped, gapWord) {
  const cells = (shareOf, draw) => ranges.map((range) => el(isTyped(range) ? "td.typed" : "td", {}, shareOf(range).kind !== "none" && draw(range, shareOf(range))));
  const words = (range, share) => (share.kind === "all" ? rangeName(range) : someOf(share));
  const rows = entries.map(({ id }, at) => {
    const draw = (range, share) => stretch(`covered.${share.kind}`, axes[0], share.sizes[0], `${id} covers ${words(range, share)}`, share.kind === "all" ? "✓" : someOf(share));
    return el("tr", {}, el("th.mono", { scope: "row" }, id), ...cells((range) => range.shares[at], draw));
  });
  const drawGap = (range, share) => stretch(`gap.${share.kind}`, axes[0], share.sizes[0], `No entry covers ${words(range, share)}`, share.kind === "all" ? gapWord : someOf(share));
  const head = ranges.map((range) => el(isTyped(range) ? "th.typed" : "th", { scope: "col" }, rangeName(range)));
  const gaps = el("tr", {}, el("th", { scope: "row" }, "no entry"), ...cells((range) => range.gaps, drawGap));
  return el(".scrolls", {}, el("table.size-map", {}, el("thead", {}, el("tr", {}, el("th", {}), ...head)), el("tbody", {}, ...rows, gaps)));
}

/** With many entries, lanes would be mostly empty. */
function strip({ axes, entries, ranges }, isTyped, gapWord) {
  const pieces = ranges.map((range) => {
    const ids = entries.filter((_, at) => range.shares[at].kind !== "none").map(({ id }) => id);
    const owners = ids.length > 1 ? `${ids.length} entries` : ids[0];
    const label = ids.length ? `${ids.join(", ")} cover${ids.length > 1 ? "" : "s"} ${rangeName(range)}` : `No entry covers ${rangeName(range)}`;
    const isPartial = range.gaps.kind === "some";
    const drawn = ids.length
      ? stretch(`covered.${isPartial ? "some" : "all"}`, axes[0], range.first, label + (isPartial ? ", in part" : ""), owners + (isPartial ? ", in part" : ""))
      : stretch("gap.all", axes[0], range.first, label, gapWord);
    return el(isTyped(range) ? ".piece.typed" : ".piece", {}, el("span", {}, rangeName(range)), drawn);
  });
  return el(".strip", {}, ...pieces);
}

/** Two sizes against each other, as batch and length are, since most gaps lie in the combinations. */
function grid([down, across], typedOn, gapWord) {
  const isLinked = down.entries.map((entry) => links(entry, [down, across]));
  const cell = (row, column) => {
    const owners = down.entries
      .map(({ id }, at) => ({ id, shares: [row.shares[at], column.shares[at]], isLinked: isLinked[at] }))
      .filter(({ shares }) => shares.every(({ kind }) => kind !== "none"));
    const isFull = owners.some(({ shares, isLinked }) => !isLinked && shares.every(({ kind }) => kind === "all"));
    const [first, second] = owners[0]?.shares.map(({ sizes }) => sizes[0]) ?? [row.first, column.first];
    const ids = owners.map(({ id }) => id).join(", ");
    const label = `${ids || "No entry"} cover${owners.length > 1 ? "" : "s"} ${owners.length && !isFull ? "some of " : ""}${rangeName(row)} by ${rangeName(column)}`;
    const selector = owners.length ? `covered.${isFull ? "all" : "some"}` : "gap.all";
    const drawn = stretch(selector, down.axes[0], first, label, ids || gapWord, [[across.axes[0], second]]);
    return el(typedOn(down)(row) && typedOn(across)(column) ? "td.typed.both" : "td", {}, drawn);
  };
  const title = (map, range, scope) => el(typedOn(map)(range) ? "th.typed" : "th", { scope }, rangeName(range));
  const head = el("tr", {}, el("th", {}), ...across.ranges.map((range) => title(across, range, "col")));
  const rows = down.ranges.map((row) => el("tr", {}, title(down, row, "row"), ...across.ranges.map((column) => cell(row, column))));
  return el(".scrolls", {}, el("table.size-map", {}, el("thead", {}, head), el("tbody", {}, ...rows)));
}

function axisName({ axes }) {
  const names = axes.map(({ name, dim }) => `\`${name}.shape[${dim}]\``);
  return names.length > 3 ? `${names.slice(0, 2).join(", ")} and ${names.length - 2} more` : listed(names);
}

function drawMaps(cache, { drawn, left }, typed) {
  if (!drawn.length) return [];
  const isWhole = !cache.hasUnseen && cache.rows.every(({ isValid, isUnderstood }) => isUnderstood || !isValid);
  const gapWord = isWhole ? "gap" : "gap?";
  const typedOn = ({ axes }) => ({ first, last }) => axes.some(({ name, dim }) => first <= typed.get(name)?.[dim] && typed.get(name)[dim] <= last);
  const isGrid = drawn.length === 2 && drawn.every(({ ranges }) => ranges.length <= MOST_GRID);
  const alone = (map) => {
    const draw = map.entries.length > MOST_LANES || map.ranges.length > MOST_LANES ? strip : lanes;
    return [prose("h4", `Sizes of ${axisName(map)} that each entry covers`), draw(map, typedOn(map), gapWord)];
  };
  const trees = isGrid
    ? [el("h4", {}, "Sizes that each entry covers"), prose("p.dim.legend", `Down: ${axisName(drawn[0])}. Across: ${axisName(drawn[1])}.`), grid(drawn, typedOn, gapWord)]
    : drawn.flatMap(alone);
  const isPartial = drawn.length > (isGrid ? 2 : 1) || drawn.some(({ axes }) => axes.length > 1) || cache.rows.some(({ needs, conditions }) => needs.length || conditions.some(({ test }) => !test));
  const isDotted = drawn.some(({ ranges }) => ranges.some(({ shares }) => shares.some(({ kind }) => kind === "some")));
  const notes = [
    (isDotted || (isGrid && drawn[0].entries.some((entry) => links(entry, drawn)))) && "A dotted bar covers only some sizes of its range.",
    "Click a bar to try its first size.",
    isPartial && "A call must also meet the entry's other columns.",
    !isWhole && "An entry that was not seen may fill a gap.",
    drawn.some(({ ranges }) => ranges.some(({ isSampled }) => isSampled)) && `A long range is tried on its first ${TRIED.toLocaleString("en")} sizes.`,
    left > 0 && `${left} more size${left > 1 ? "s vary" : " varies"}.`,
  ];
  return [...trees, el("p.dim.legend", {}, notes.filter(Boolean).join(" "))];
}

/** A shape with `size` on an axis. Its other sizes are those typed, or else those of an entry. */
function shapeWith(cache, typed, { name, dim }, size) {
  const shapes = [typed.get(name), ...cache.rows.map(({ shapes }) => new Map(shapes).get(name))].filter((shape) => shape?.length > dim);
  const base = shapes[0].map((own, at) => own ?? shapes.find((shape) => shape[at] > 1)?.[at] ?? 16);
  return base.with(dim, size);
}

/** Makes the caches inside `element` answer. Call what it gives after their content has changed. */
export function askable(element) {
  /** By cache: what was typed, since a card may come to hold another cache; and its maps. */
  const states = new Map();
  const read = new WeakMap();

  function stateOf(card) {
    const text = card.dataset.cache;
    if (read.get(card)?.text !== text) read.set(card, { text, cache: JSON.parse(text) });
    const known = read.get(card);
    if (!states.has(known.cache.id)) states.set(known.cache.id, new Map());
    return Object.assign(known, { texts: states.get(known.cache.id) });
  }

  function show(card) {
    const state = stateOf(card);
    const { cache, texts } = state;
    const output = card.querySelector(".ci-answer");
    if (!output) return;
    for (const input of card.querySelectorAll(".ci-shape")) {
      const text = texts.get(input.dataset.name) ?? "";
      if (input.value !== text) input.value = text;
    }
    const { typed, problems } = typedIn(card);
    let found = { outcome: "", ids: [], trees: [] };
    if (problems.length) found = { outcome: "bad", ids: [], trees: problems.map((text) => prose("p.outcome.eager", text)) };
    else if (typed.size) found = answer(cache, typed);
    patch(output, found.trees);
    Object.assign(output.dataset, { outcome: found.outcome, entries: found.ids.join(" ") });
    for (const row of card.querySelectorAll("[data-row]")) row.classList.toggle("ci-serves", found.ids.includes(row.dataset.row));
    state.maps ??= sizeMaps(cache, MOST_MAPS);
    patch(card.querySelector(".ci-size-maps"), drawMaps(cache, state.maps, typed));
  }

  element.addEventListener("input", ({ target }) => {
    if (!target.matches(".ci-shape")) return;
    const card = target.closest(".ci-cache");
    stateOf(card).texts.set(target.dataset.name, target.value);
    show(card);
    card.querySelector(".ci-question").scrollIntoView({ block: "nearest" });
  });
  element.addEventListener("click", ({ target }) => {
    const tried = target.closest("[data-try]")?.dataset.try;
    if (!tried) return;
    const card = target.closest(".ci-cache");
    const { cache, texts } = stateOf(card);
    const { typed } = typedIn(card);
    for (const [axis, size] of JSON.parse(tried)) {
      typed.set(axis.name, shapeWith(cache, typed, axis, size));
      texts.set(axis.name, typed.get(axis.name).join(", "));
    }
    show(card);
    card.querySelector(".ci-question").scrollIntoView({ block: "nearest" });
  });
  return (compilation) => {
    for (const card of element.querySelectorAll(".ci-cache")) {
      show(card);
      for (const button of card.querySelectorAll("[data-entry]")) {
        button.setAttribute("aria-pressed", button.dataset.entry === compilation);
      }
    }
  };
}
