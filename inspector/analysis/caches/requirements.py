"""What one entry requires of a call, as cells to show and as conditions to judge."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from inspector.analysis.caches import conditions
from inspector.causes.tensors import TensorFacts, peculiarities
from inspector.model import Guard, Sizes
from inspector.model.cache_keys import Key
from inspector.model.cache_table import Condition, Expression
from inspector.model.values import show, show_setting
from inspector.observe.privacy import shorten
from inspector.torch_trace.guard_changes import EMPTY_GUARD, ID_GUARD, LENGTH_GUARD, MEMBER_GUARD
from inspector.torch_trace.parsers.guards import parse_state, parse_tensor
from inspector.torch_trace.parsers.names import user_name

#: The field that holds the conditions on sizes which are no plain bounds.
SIZES = "conditions on sizes"

_TENSOR = re.compile(r"check_tensor\((.*), \w+, DispatchKeySet\(")
_EQUAL = re.compile(r"(___as_tensor\(\S+\)\.item\(\)|[LG]\[\S+[\w\]]) (==|is) (.+)")
_SYMBOLIC = re.compile(r"\.(?:size|stride)\(\)\[|\.storage_offset\(\)")
_SOURCE = re.compile(r"\b[LG]\['")
_INTEGER = re.compile(r"-?\d{1,19}")


@dataclass(slots=True)
class Requirements:
    key: Key = field(default_factory=Key)
    shapes: dict[str, Sizes] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    #: The tensors whose shape the caller chooses, unlike a parameter's.
    passed: list[str] = field(default_factory=list)
    #: The integers that it guards, with None for a symbolic one.
    numbers: dict[str, int | None] = field(default_factory=dict)
    is_understood: bool = True


def of_key(key: Key) -> Requirements:
    own = Key(key.cache, dict(key.cells), key.identities, is_unchecked=key.is_unchecked)
    found = Requirements(own, dict(key.shapes), passed=list(key.shapes))
    for name, strides in key.strides.items():
        found.conditions += conditions.fixed_strides(name, strides)
    _name_contiguous(found, key.strides)
    return found


def of_wording(guards: Iterable[Guard]) -> Requirements:
    """For `jit` and JAX in an older file, which has their keys only in words."""
    cells: dict[str, list[str]] = {}
    for guard in guards:
        cells.setdefault(guard.name, []).append(guard.text.removeprefix("is "))
    key = Key(cells={name: "; ".join(texts) for name, texts in cells.items()})
    return Requirements(key, is_understood=False)


def of_guards(guards: Iterable[Guard]) -> Requirements:
    return _Reader(list(guards)).found


def _name_contiguous(found: Requirements, names: Iterable[str]) -> None:
    """Strides that only follow from the shape are no difference between entries."""
    products = conditions.Products(found.shapes, found.conditions)
    for name in names:
        if name in found.shapes and products.is_contiguous(name):
            found.key.cells[f"{name}.stride"] = "contiguous"


class _Reader:
    """Reads dynamo's own text of each guard, which every recording and log has."""

    def __init__(self, guards: list[Guard]) -> None:
        self.found = Requirements(is_understood=bool(guards))
        self._cells, self._identities = self.found.key.cells, self.found.key.identities
        #: The user's name for each source that is a tensor or an integer.
        self._names: dict[str, str] = {}
        self._types: dict[str, tuple[str, str]] = {}
        self._numeric: set[str] = set()
        rest = [guard for guard in guards if not self._declare(guard)]
        for guard in rest:
            self._take(guard)
        self._finish()

    def _name(self, source: str, wanted: str) -> str:
        """The values that wait at a graph break all go by one name, and must stay apart."""
        if source not in self._names:
            waiting = re.search(r"___stack([1-9]\d{0,8})", source)
            if waiting and wanted.startswith("intermediate"):
                wanted = wanted.replace("intermediate", f"intermediate_{int(waiting[1]) + 1}", 1)
            self._names[source] = wanted
        return self._names[source]

    def _declare(self, guard: Guard) -> bool:
        """Takes the guards that say what a source is."""
        if (found := _TENSOR.match(guard.raw)) and (tensor := parse_tensor(guard.raw)):
            if not found[1].startswith("___as_tensor("):
                self._tensor(self._name(found[1], guard.name), tensor, guard.boilerplate)
        elif found := ID_GUARD.match(guard.raw):
            check, source, address, kind = found.groups()
            name = self._name(source, guard.name)
            if check == "obj":
                kind = "function" if kind == "code" else kind or "object"
                self._cells.setdefault(name, "None" if kind == "NoneType" else f"<{kind}>")
                self._identities[name] = self._identities.get(name, "") + address
            elif not source.endswith(("__dict__", "_modules", "_parameters", "_buffers", "']')")):
                self._types.setdefault(name, (kind or "type", address))
                if kind in ("int", "float"):
                    self._numeric.add(source)
                if kind == "int":
                    self.found.numbers[name] = None
        return bool(found)

    def _tensor(self, name: str, tensor: TensorFacts, is_internal: bool) -> None:
        self.found.shapes[name] = tensor.sizes
        self.found.conditions += conditions.fixed_strides(name, tensor.strides)
        if None in tensor.sizes or not (is_internal or name.startswith(("self.", "self["))):
            self.found.passed.append(name)
        self._cells |= {
            name: ", ".join([tensor.type, *peculiarities(tensor.keys)]),
            f"{name}.shape": show(tensor.sizes),
            f"{name}.stride": show(tensor.strides),
            f"{name}.dtype": tensor.dtype,
            f"{name}.device": tensor.device,
            f"{name}.requires_grad": str(tensor.requires_grad),
        }

    def _take(self, guard: Guard) -> None:
        code, cells = guard.raw, self._cells
        if " against " in code and (state := parse_state(code)):
            cells |= {name: show_setting(value) for (_, name), value in state.items()}
        elif _SYMBOLIC.search(code):
            self._add_condition(guard, self._parse(code))
        elif (equal := _EQUAL.fullmatch(code)) and not self._is_arithmetic(equal):
            self._value(guard, equal[1], equal[3])
        elif (length := LENGTH_GUARD.fullmatch(code)) or EMPTY_GUARD.fullmatch(code):
            source = length[1] if length else code.removeprefix("not ")
            table = re.search(r"\.(_modules|_parameters|_buffers)$", source)
            cells[f"len({guard.name}{table[0] if table else ''})"] = length[2] if length else "0"
        elif member := MEMBER_GUARD.fullmatch(code):
            if not guard.boilerplate:
                cells[f"{member[2]} in {guard.name}"] = str(not member[1])
        elif self._reads_number(code) and not re.match(r"not (math\.)?isnan", code):
            self._add_condition(guard, self._parse(code))
        elif code.endswith(" is not None"):
            cells.setdefault(guard.name, "not None")

    def _is_arithmetic(self, equal: re.Match[str]) -> bool:
        return equal[2] == "==" and bool(_SOURCE.search(equal[3]))

    def _reads_number(self, code: str) -> bool:
        return ").item()" in code or any(source in code for source in self._numeric)

    def _value(self, guard: Guard, source: str, value: str) -> None:
        name = self._name(source, guard.name)
        if _SOURCE.search(value):
            # Which of two names for one object has the other guards is up to torch.
            self._cells[name] = f"the same object as {user_name(value)}"
            return
        # The wording has been through the privacy rules.
        self._cells[name] = guard.text.removeprefix("is ")
        self._identities[name] = value
        if _INTEGER.fullmatch(value):
            self.found.numbers[name] = int(value)

    def _parse(self, code: str) -> Expression | None:
        return conditions.parse(code, lambda source: self._names.get(source) or user_name(source))

    def _add_condition(self, guard: Guard, expression: Expression | None) -> None:
        is_layout = any(kind in ("stride", "offset") for kind, _ in conditions.leaves(expression))
        self.found.conditions.append(Condition(shorten(guard.text, 300), expression, is_layout))

    def _finish(self) -> None:
        found, cells = self.found, self._cells
        ranges: dict[Expression, tuple[float, float]] = {}
        others = []
        for condition in found.conditions:
            if bound := conditions.bounds(condition.expression):
                low, high = ranges.get(bound[0], (-math.inf, math.inf))
                ranges[bound[0]] = max(low, bound[1]), min(high, bound[2])
            elif not condition.is_layout:
                others.append(condition.text)
        for condition in found.conditions:
            match condition.expression:
                case ("==", ("size", *_) as size, other) if other in ranges:
                    ranges.setdefault(size, ranges[other])
        cells[SIZES] = "; ".join(dict.fromkeys(others)) or "none"
        for name, sizes in found.shapes.items():
            told = (
                _range(ranges.get(("size", name, dim))) if size is None else str(size)
                for dim, size in enumerate(sizes)
            )
            cells[f"{name}.shape"] = f"({', '.join(told)})"
        for name, value in found.numbers.items():
            if value is None:
                cells[name] = _range(ranges.get(("number", name)))
        for name, (kind, address) in self._types.items():
            if name not in cells:
                cells[name], self._identities[name] = f"any {kind}", address
        _name_contiguous(found, found.shapes)


def _range(bounds: tuple[float, float] | None) -> str:
    low, high = bounds or (-math.inf, math.inf)
    if high == math.inf:
        return "any" if low == -math.inf else f"≥ {low}"
    return f"≤ {high}" if low == -math.inf else f"{low}–{high}"
