// Judges sizes against a cache entry's conditions. These are typed trees, and no text is ever run.
// A value that is not known is undefined, and so is whatever depends on it.

const LEAVES = ["size", "stride", "offset", "number"];
const COMPARISONS = ["==", "!=", "<", "<=", ">", ">="];
// Python rounds a quotient down, and gives a remainder the sign of its divisor.
const remainder = (a, b) => a % b + (a % b !== 0 && a < 0 !== b < 0 ? b : 0);
const OPERATIONS = new Map(
  Object.entries({
    "+": (a, b) => a + b,
    "-": (a, b) => a - b,
    "*": (a, b) => a * b,
    "/": (a, b) => a / b,
    "//": (a, b) => Math.round((a - remainder(a, b)) / b),
    "%": remainder,
    "**": (a, b) => a ** b,
    "==": (a, b) => a === b,
    "!=": (a, b) => a !== b,
    "<": (a, b) => a < b,
    "<=": (a, b) => a <= b,
    ">": (a, b) => a > b,
    ">=": (a, b) => a >= b,
    not: (a) => !a,
    float: (a) => a,
    max: Math.max,
    min: Math.min,
    abs: Math.abs,
    floor: Math.floor,
    ceil: Math.ceil,
    trunc: Math.trunc,
  }),
);
export const LARGEST = 2 ** 40;
/** How many sizes of a range are tried, where a condition is no plain bound. */
export const TRIED = 1024;

const isLeaf = (tree) => Array.isArray(tree) && LEAVES.includes(tree[0]);
const keyOf = (leaf) => JSON.stringify(leaf);

function leavesOf(tree) {
  if (!Array.isArray(tree)) return [];
  return isLeaf(tree) ? [tree] : tree.slice(1).flatMap(leavesOf);
}

/** `read(leaf)` gives a size, a stride or a number. True is 1 and false is 0. */
export function evaluate(tree, read) {
  if (!Array.isArray(tree)) return tree ?? undefined;
  if (isLeaf(tree)) return read(tree);
  const [name, ...operands] = tree;
  const values = operands.map((each) => evaluate(each, read));
  if (name === "and" && values.includes(0)) return 0;
  if (name === "or" && values.some(Boolean)) return 1;
  if (name === "if") return values[0] === undefined ? undefined : values[values[0] ? 1 : 2];
  if (values.includes(undefined)) return undefined;
  if (name === "and" || name === "or") return Number(name === "and");
  const result = Number(OPERATIONS.get(name)?.(...values));
  // Beyond this, JavaScript's integers are not exact. A minimum or a maximum rounds nothing.
  return Math.abs(result) <= Number.MAX_SAFE_INTEGER || ["min", "max"].includes(name) ? result : undefined;
}

/** What is known of a call, if the entry is to serve it. A tensor left blank takes what fits. */
class Call {
  #values = new Map();

  constructor(entry, typed) {
    this.typed = typed;
    for (const [name, sizes] of entry.shapes) {
      for (const [dim, size] of (typed.get(name) ?? sizes).entries()) this.#set(["size", name, dim], size);
    }
    const equalities = entry.conditions.filter(({ test, isLayout }) => !isLayout && test?.[0] === "==");
    for (let known = -1; known < this.#values.size; ) {
      known = this.#values.size;
      for (const { test } of equalities) {
        for (const [subject, other] of [test.slice(1), test.slice(1).reverse()]) {
          if (subject[0] === "size" && this.read(subject) === undefined) this.#set(subject, evaluate(other, this.read));
        }
      }
    }
  }

  #set(leaf, value) {
    if (value != null) this.#values.set(keyOf(leaf), value);
  }

  read = (leaf) => {
    const [kind, name, dim] = leaf;
    const given = this.typed.get(name);
    if (kind === "size") return this.#values.get(keyOf(leaf));
    if (kind === "number") return typeof given === "number" ? given : undefined;
    if (!Array.isArray(given)) return undefined;
    return kind === "offset" ? 0 : given.slice(dim + 1).reduce((stride, size) => stride * Math.max(size, 1), 1);
  };
}

function shapeFailure(name, sizes, given) {
  if (given.length !== sizes.length) return `needs \`${name}\` to have ${sizes.length} dimension${sizes.length === 1 ? "" : "s"}`;
  const dim = sizes.findIndex((size, at) => size !== null && size !== given[at]);
  return dim < 0 ? null : `needs \`${name}.shape[${dim}]\` to be ${sizes[dim]}`;
}

function conditionFailure({ text, test }, read) {
  const [operator, low, subject] = test[0] === "and" ? test[1] : test;
  const isZeroOrOne = operator === "<=" && low === 2 && subject[0] === "size" && read(subject) < 2;
  return `needs \`${text}\`${isZeroOrOne ? ", since sizes 0 and 1 get entries of their own" : ""}`;
}

/**
 * How an entry meets `typed`, a map of names to shapes and numbers. `failure` rules it out, `layout`
 * does so for contiguous tensors, `needs` are what else must hold, and `doubts` cannot be judged.
 */
export function judge(cache, entry, typed) {
  const verdict = { id: entry.id, failure: null, layout: null, needs: [], doubts: [] };
  if (!entry.isValid) return { ...verdict, failure: "was invalidated, and serves no call" };
  if (!entry.isUnderstood) return { ...verdict, doubts: ["what it requires was not seen"] };
  for (const [name, sizes] of entry.shapes) {
    if (typed.has(name)) verdict.failure ??= shapeFailure(name, sizes, typed.get(name));
  }
  if (verdict.failure) return verdict;
  const { read } = new Call(entry, typed);
  const open = [];
  for (const condition of entry.conditions) {
    const holds = evaluate(condition.test, read);
    const leaves = leavesOf(condition.test);
    const isBlank = ([, name]) => !typed.has(name);
    if (holds === 0 && condition.isLayout) verdict.layout ??= condition.text;
    else if (holds === 0) verdict.failure ??= conditionFailure(condition, read);
    else if (holds !== undefined) continue;
    else if (!leaves.some((leaf) => read(leaf) === undefined)) verdict.doubts.push(`\`${condition.text}\` is not understood`);
    else if (!(condition.isLayout && leaves.some((leaf) => leaf[0] !== "size" && isBlank(leaf)))) open.push(`\`${condition.text}\``);
  }
  for (const [name, sizes] of entry.shapes) {
    const shape = sizes.map((_, dim) => read(["size", name, dim]) ?? "any");
    const matters = cache.varying.includes(name) || (sizes.includes(null) && cache.tensors.includes(name));
    if (matters && !typed.has(name)) verdict.needs.push(`\`${name}\` has shape (${shape.join(", ")})`);
  }
  const others = entry.needs.filter(({ unless }) => !unless?.every((name) => typed.has(name)));
  verdict.needs = [...others.map(({ text }) => text), ...verdict.needs, ...new Set(open)];
  return verdict;
}

/** The conditions of an entry on one size and on those that equal it, with that size as `n`. */
function conditionsOn(entry, name, dim) {
  const shapes = new Map(entry.shapes);
  const sizes = shapes.get(name);
  if (!sizes) return [];
  if (dim >= sizes.length) return [0];
  const n = ["number", "n"];
  if (sizes[dim] !== null) return [["==", n, sizes[dim]]];
  const tests = entry.conditions.filter(({ isLayout }) => !isLayout).map(({ test }) => test);
  const equal = new Set([keyOf(["size", name, dim])]);
  const ties = tests.filter((test) => test?.[0] === "==" && test.slice(1).every(isLeaf)).map((test) => test.slice(1).map(keyOf));
  for (let known = 0; known < equal.size; ) {
    known = equal.size;
    for (const pair of ties) if (pair.some((key) => equal.has(key))) for (const key of pair) equal.add(key);
  }
  const renamed = (tree) => {
    if (!Array.isArray(tree)) return tree;
    if (!isLeaf(tree)) return [tree[0], ...tree.slice(1).map(renamed)];
    return equal.has(keyOf(tree)) ? n : ((tree[0] === "size" ? shapes.get(tree[1])?.[tree[2]] : null) ?? tree);
  };
  const parts = (tree) => (tree?.[0] === "and" ? tree.slice(1).flatMap(parts) : [tree]);
  const own = tests.flatMap(parts).map(renamed).filter((tree) => {
    const leaves = leavesOf(tree);
    return leaves.length && leaves.every((leaf) => leaf === n) && !(tree[0] === "==" && tree[1] === tree[2]);
  });
  return [...new Map(own.map((tree) => [keyOf(tree), tree])).values()].sort();
}

/** Whether it never falls as `n` grows, and is never negative. */
function rises(tree) {
  if (!Array.isArray(tree)) return tree >= 0;
  const [name, ...operands] = tree;
  if (name === "//") return rises(operands[0]) && operands[1] > 0;
  return isLeaf(tree) || (["+", "*", "max", "min"].includes(name) && operands.every(rises));
}

/** The sizes at which a plain bound may change its answer. Null for any other condition. */
function turningPoints(tree) {
  if (!Array.isArray(tree)) return [];
  const [side, bound] = typeof tree[1] === "number" ? [tree[2], tree[1]] : [tree[1], tree[2]];
  if (!COMPARISONS.includes(tree[0]) || typeof bound !== "number" || !rises(side)) return null;
  const turnsAbove = tree[0] === (side === tree[1] ? "<=" : ">=") || tree[0] === (side === tree[1] ? ">" : "<");
  const turns = ["==", "!="].includes(tree[0]) ? [">=", ">"] : [turnsAbove ? ">" : ">="];
  return turns.map((operator) => {
    let [low, high] = [0, LARGEST];
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (evaluate([operator, side, bound], () => middle) === 0) low = middle + 1;
      else high = middle;
    }
    return low;
  });
}

/** Which of the sizes tried are in a set: `all`, `none`, or `some` with the first few. */
function share(sizes, flags) {
  const members = sizes.filter((_, index) => flags[index]);
  const kind = members.length === sizes.length ? "all" : members.length ? "some" : "none";
  return { kind, sizes: kind === "some" ? members.slice(0, 4) : members.slice(0, 1) };
}

function ranges(conditions) {
  const points = conditions.map((own) => own.map(turningPoints));
  const starts = [...new Set([0, ...points.flat(2).filter((point) => point !== null && point < LARGEST)])].sort((a, b) => a - b);
  const isIrregular = points.flat().includes(null);
  const found = [];
  for (const [index, first] of starts.entries()) {
    const last = (starts[index + 1] ?? Infinity) - 1;
    const sizes = Array.from({ length: isIrregular ? Math.min(last - first + 1, TRIED) : 1 }, (_, step) => first + step);
    const flags = conditions.map((own) => sizes.map((size) => own.every((tree) => evaluate(tree, () => size) !== 0)));
    const shares = flags.map((each) => share(sizes, each));
    const gaps = share(sizes, sizes.map((_, at) => !flags.some((each) => each[at])));
    const range = { first, last, shares, gaps, isSampled: isIrregular && last - first >= TRIED };
    const before = found.at(-1);
    const isSame = before?.shares.every(({ kind }, at) => kind !== "some" && kind === shares[at].kind);
    if (isSame) Object.assign(before, { last, isSampled: before.isSampled || range.isSampled });
    else found.push(range);
  }
  return found;
}

/** Whether an entry's conditions tie a size of one map to a size of the other. */
export function links(entry, maps) {
  const isOn = (leaf, { axes }) => axes.some(({ name, dim }) => keyOf(leaf) === keyOf(["size", name, dim]));
  const ties = ({ test }) => test === null || maps.every((map) => leavesOf(test).some((leaf) => isOn(leaf, map)));
  return entry.conditions.some((condition) => !condition.isLayout && ties(condition));
}

/** For each size that varies: the ranges in which every entry answers alike. Equal maps are one. */
export function sizeMaps(cache, most) {
  const entries = cache.rows.filter(({ isValid, isUnderstood }) => isValid && isUnderstood);
  const maps = new Map();
  for (const name of cache.tensors) {
    const shapes = entries.map((entry) => new Map(entry.shapes).get(name)).filter(Boolean);
    for (let dim = 0; dim < Math.max(0, ...shapes.map(({ length }) => length)); dim++) {
      const sizes = new Set(shapes.filter(({ length }) => dim < length).map((shape) => shape[dim]));
      if (sizes.size < 2 && !sizes.has(null)) continue;
      const conditions = entries.map((entry) => conditionsOn(entry, name, dim));
      const key = JSON.stringify(conditions);
      if (!maps.has(key)) maps.set(key, { axes: [], entries, conditions });
      maps.get(key).axes.push({ name, dim });
    }
  }
  const drawn = [...maps.values()].slice(0, most).map((map) => ({ ...map, ranges: ranges(map.conditions) }));
  return { drawn, left: maps.size - drawn.length };
}
