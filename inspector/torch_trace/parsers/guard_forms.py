"""The guards that call a function on a value, or check some state of torch's, and their words."""

import re
from dataclasses import dataclass

from inspector.causes.values import described
from inspector.model import Cause, CauseKind, Part, Path, Root


@dataclass(frozen=True)
class Form:
    """A guard whose code starts with `pattern`."""

    pattern: str
    kind: CauseKind
    #: The condition in plain words.
    wording: str
    #: What the value or the setting was, and is, if no more can be told.
    change: tuple[str, str] = ("as compiled", "something else")
    part: Part = Part.OTHER
    #: The name of the setting, for a guard that ignores the value that it is given.
    setting: str = ""

    def cause(self, path: Path, old: str = "", new: str = "") -> Cause:
        path = Path(Root.SETTING, self.setting) if self.setting else path
        told = (old, new) if old and new and old != new else self.change
        return described(self.kind, path, *told, part=self.part, **self._aspect)

    @property
    def _aspect(self) -> dict[str, str]:
        return {"aspect": ""} if self.part == Part.OTHER else {}


def _state(pattern: str, setting: str) -> Form:
    wording = f"{setting} is unchanged"
    return Form(
        pattern, CauseKind.GLOBAL_STATE, wording, ("as compiled", "changed"), setting=setting
    )


_TYPE, _VALUE, _CONTAINER = CauseKind.TYPE, CauseKind.VALUE, CauseKind.CONTAINER
_FORMS = [
    Form(r"__dtensor_spec_", _VALUE, "has the same mesh and placements", part=Part.PLACEMENT),
    Form(r"___check_metadata_", _VALUE, "has the same subclass metadata", part=Part.METADATA),
    Form(r"___check_opaque_guard_fn_", _VALUE, "has the same state", part=Part.METADATA),
    Form(r"(?:int|float|str|bytes|complex)\(\S+\) == ", _VALUE, "has the same value"),
    Form(
        r"___(?:normalize_\w+_iter|\w+iterator_len)\(",
        _VALUE,
        "is an iterator at the same position",
        part=Part.POSITION,
    ),
    Form(r"___dict_version\(", _CONTAINER, "is unchanged", ("its earlier contents", "others")),
    Form(
        r"list\(.*\.keys\(.*\) == |___ordered_dict_order\(|___check_order\(",
        _CONTAINER,
        "has the same keys, in the same order",
        ("one order", "another"),
        Part.KEYS,
    ),
    Form(
        r"\S+\.raw_repr\(\) == ", _VALUE, "has the same dispatch keys", ("one key set", "another")
    ),
    Form(r"___check_fake_script_type\(", _TYPE, "has the same type", ("one type", "another")),
    Form(
        r"___check_(?:function_code|native_method)\(",
        CauseKind.IDENTITY,
        "is the same function",
        ("one function", "another"),
    ),
    Form(
        r"___cow_tensor_matches\(.*True\)",
        _TYPE,
        "is a lazy clone",
        ("a lazy clone", "a tensor with memory of its own"),
    ),
    Form(
        r"___cow_tensor_matches\(",
        _TYPE,
        "is no lazy clone",
        ("a tensor with memory of its own", "a lazy clone"),
    ),
    Form(r"torch\._C\._is_fake_tensor\(.*True", _TYPE, "is fake", ("a fake tensor", "a real one")),
    Form(r"torch\._C\._is_fake_tensor\(", _TYPE, "is real", ("a real tensor", "a fake one")),
    Form(
        r"___has_no_tangent\(",
        _TYPE,
        "has no forward-mode tangent",
        ("a plain tensor", "a dual tensor"),
    ),
    Form(
        r"\S+ == ___get_current_stream\(",
        _VALUE,
        "is the current stream",
        ("the current stream", "another stream"),
    ),
    Form(
        r"\S+ != ___get_current_stream\(",
        _VALUE,
        "is not the current stream",
        ("another stream", "the current stream"),
    ),
    Form(
        r"check_overlapping\(",
        CauseKind.ALIASING,
        "shares memory with the same inputs",
        ("sharing memory with some inputs", "with others"),
        Part.OVERLAP,
    ),
    _state(r"\S+\.forward_ad\._current_level", "the level of forward-mode autograd"),
    _state(r"\S+\.compare_functorch_state", "the stack of torch.func transforms"),
    _state(r"\S+_saved_tensors_hooks", "the saved-tensor hooks setting"),
    _state(r"\S+\._get_current_annotation", "the FX annotation"),
]
_ANY = re.compile("|".join(f"({each.pattern})" for each in _FORMS))


def form_of(code: str) -> Form | None:
    found = _ANY.match(code)
    return _FORMS[found.lastindex - 1] if found and found.lastindex else None
