"""Writes the JSON Schema of `--json` from the typed records.

Run it after changing a record that a command prints. If the difference removes or redefines a
key, raise `SCHEMA_VERSION` too.
"""

import json
from dataclasses import fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from inspector.analysis.remedies.base import Remedy, advice_of
from inspector.answers.answer import SCHEMA_VERSION, Problem, Step
from inspector.cli.commands import SKILL
from inspector.cli.options import COMMANDS
from inspector.doctor.report import Report
from inspector.fixing.candidates import Edit  # That module loads every edit.
from inspector.model import (
    Advice,
    Attempt,
    Break,
    Cause,
    Finding,
    Job,
    Location,
    Outcome,
    Path,
    Profile,
    Proof,
    Trial,
    Tuning,
)
from inspector.model.checks import Verdict
from inspector.model.comparison import Comparison
from inspector.model.values import Described

FILE = SKILL / "schema.json"
SCALARS = {str: "string", int: "integer", bool: "boolean", NoneType: "null"}
#: The keys that the JSON has beyond a record's fields.
ADDED = {
    Step: {"command": str},
    Cause: {"detail": str, "text": str},
    Finding: {"is_untried": bool, "causes": list[Cause], "breaks": list[Break]},
    Profile: {"is_tie": bool},
    Job: {"other_seconds": float},
    Tuning: {"baseline": Trial | None, "best": Trial | None},
    Comparison: {"is_worse": bool},
    Report: {"ok": bool},
}
#: A dictionary stands for an object with those keys, and a list for an array of its item.
RECORDING = {
    "recording": str | None,
    "origin": str,
    "environment": dict[str, str],
    "totals": {
        "calls": int,
        "outcomes": {outcome.value: int for outcome in Outcome},
        "compilations": int,
        "breaks": int,
        "compile_seconds": float,
    },
    "findings": list[Finding],
    "calls": [
        {
            "function": str,
            "rank": int | None,
            "outcome": Outcome,
            "count": int,
            "seconds": float,
            "causes": list[Cause],
            "compilations": list[str],
            "error": str,
        }
    ],
    "compilations": [
        {
            "id": str,
            "function": str,
            "rank": int | None,
            "seconds": float,
            "location": Location | None,
            "previous": str | None,
            "causes": list[Cause],
            "error": str,
        }
    ],
    "breaks": list[Break],
    "profiles": list[Profile],
    "job": Job | None,
    "checks": [
        {
            "function": str,
            "rank": int | None,
            "verdict": Verdict,
            "calls": list[int],
            "message": str,
            "workaround": str,
            "workaround_cost": float | None,
        }
    ],
    "repair": (
        {
            "attempts": list[Attempt],
            "patch": str | None,
            "proof": Proof | None,
            "note": str,
            "skipped": [{"function": str, "reason": str}],
        },
        NoneType,
    ),
    "tunings": list[Tuning],
    "tuned_patch": str,
    "notes": list[str],
}


class Builder:
    def __init__(self):
        self.definitions = {}

    def of(self, hint):
        """The schema of a type. A tuple stands for a union."""
        origin, inner = get_origin(hint), get_args(hint)
        if isinstance(hint, dict):
            properties = {name: self.of(item) for name, item in hint.items()}
            return {"type": "object", "properties": properties, "required": list(hint)}
        if isinstance(hint, list):
            return {"type": "array", "items": self.of(hint[0])}
        if isinstance(hint, tuple) or origin in (Union, UnionType):
            return self.union([self.of(option) for option in inner or hint])
        if origin is tuple and inner[-1] is not ...:
            return {"type": "array", "prefixItems": list(map(self.of, inner)), "items": False}
        if origin in (list, tuple):
            return self.of([inner[0]])
        if origin is dict:
            return {"type": "object", "additionalProperties": self.of(inner[1])}
        if hint is float:
            return {"type": ["number", "null"]}  # Null stands for NaN and infinity too.
        if hint in (Path, Described):
            return self.of(str)
        if hint in SCALARS:
            return {"type": SCALARS[hint]}
        if hint is Advice:
            return self.named("Remedy", remedy_schema())
        if issubclass(hint, Enum):
            return self.named(hint.__name__, {"enum": [member.value for member in hint]})
        return self.named(hint.__name__, self.of(keys_of(hint)))

    def union(self, options):
        if any(option.keys() != {"type"} for option in options):
            return {"anyOf": options}
        types = (option["type"] for option in options)
        names = [name for one in types for name in ([one] if isinstance(one, str) else one)]
        return {"type": list(dict.fromkeys(names))}

    def named(self, name, schema):
        assert self.definitions.setdefault(name, schema) == schema, f"two types are called {name}"
        return {"$ref": f"#/$defs/{name}"}


def keys_of(record: Any):
    assert is_dataclass(record), record
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in fields(record)} | ADDED.get(record, {})


def subclasses(base):
    return [found for child in base.__subclasses__() for found in (child, *subclasses(child))]


def remedy_schema():
    kinds = {}
    for record in (*subclasses(Remedy), *subclasses(Edit)):
        if hasattr(record, "wording") and not record.__name__.startswith("_"):
            kind = advice_of(object.__new__(record), []).kind
            kinds.setdefault(kind, set()).update(each.name for each in fields(record) if each.repr)
    return {
        "description": "Advice or an edit as data. x-kinds lists the other keys of each kind.",
        "type": "object",
        "properties": {"kind": {"type": "string"}},
        "required": ["kind"],
        "additionalProperties": True,
        "x-kinds": {kind: " ".join(sorted(names)) for kind, names in sorted(kinds.items())},
    }


def schema():
    builder = Builder()
    head = builder.of({"exit_code": int, "error": Problem | None, "next": list[Step]})
    results = {
        ("run", "show"): ("RecordingResult", RECORDING),
        ("fix", "tune"): ("SearchResult", {"patch_file": str | None} | RECORDING),
        ("diff",): ("DiffResult", keys_of(Comparison)),
        ("doctor",): ("DoctorResult", keys_of(Report)),
        ("skill",): ("SkillResult", {"skill": str, "schema": str}),
    }
    cases = []
    for commands, (name, keys) in results.items():
        # After an error, a command has either all of its own keys or none.
        has_keys = [{"properties": {"error": {"type": "null"}}}, {"required": [next(iter(keys))]}]
        condition = {"properties": {"command": {"enum": list(commands)}}, "anyOf": has_keys}
        cases.append({"if": condition, "then": builder.named(name, builder.of(keys))})
    own = {"schema_version": {"const": SCHEMA_VERSION}, "command": {"enum": [*COMMANDS, None]}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "The output of `inspector COMMAND --json`",
        "description": "Later releases may add keys and kinds without changing schema_version.",
        "type": "object",
        "properties": own | head["properties"],
        "required": [*own, *head["required"]],
        "allOf": cases,
        "$defs": dict(sorted(builder.definitions.items())),
    }


def dumps(value, indent=""):
    """JSON with short values on one line, so that a change reads well in a diff."""
    flat, deeper = json.dumps(value), indent + "  "
    if isinstance(value, dict) and len(flat) > 80:
        rows = (f"{deeper}{json.dumps(key)}: {dumps(item, deeper)}" for key, item in value.items())
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    return flat


if __name__ == "__main__":
    FILE.write_text(dumps(schema()) + "\n")
