"""The manual covers the package, and its scripts treat pages as they promise."""

import ast
import re

import pytest
from refresh_docs import ROOT, refresh

import inspector

pytestmark = pytest.mark.portable


def visible_from(expression, module):
    """Returns the module's statements, and the nodes of the definition around an expression."""
    (around,) = [
        node for node in module.body if node.lineno <= expression.lineno <= node.end_lineno
    ]
    return [*module.body, *ast.walk(around)]


def kinds_in(expression, module):
    """Yields the strings that an expression can give, following names within its module."""
    match expression:
        case ast.Constant(str(text)):
            yield text
        case ast.IfExp(body=first, orelse=second):
            yield from kinds_in(first, module)
            yield from kinds_in(second, module)
        case ast.Dict(values=values):
            for value in values:
                yield from kinds_in(value, module)
        case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[_, default]):
            yield from kinds_in(table, module)
            yield from kinds_in(default, module)
        case ast.Call(func=ast.Name(id=name)):
            (function,) = [node for node in module.body if getattr(node, "name", "") == name]
            for node in ast.walk(function):
                if isinstance(node, ast.Return):
                    yield from kinds_in(node.value, module)
        case ast.Name(id=name):
            for node in visible_from(expression, module):
                if isinstance(node, ast.Assign):
                    targets = getattr(node.targets[0], "elts", node.targets)
                    values = getattr(node.value, "elts", [node.value])
                    for target, value in zip(targets, values, strict=False):
                        if getattr(target, "id", "") == name:
                            yield from kinds_in(value, module)
        case _:
            pytest.fail(f"cannot read the kind of a finding from `{ast.unparse(expression)}`")


def test_every_kind_of_finding_has_its_entry():
    kinds = set()
    for path in (ROOT / "inspector").rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "inding(" not in source:
            continue
        module = ast.parse(source)
        for node in ast.walk(module):
            match node:
                case ast.Call(ast.Name("Finding") | ast.Attribute(attr="finding"), [kind, _, *_]):
                    kinds.update(kinds_in(kind, module))

    page = (ROOT / "docs" / "causes.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^### `(\w+)`$", page, re.MULTILINE)) == kinds
    overview = page.partition("\n## Findings\n")[2].partition("\n### ")[0]
    assert set(re.findall(r"\]\(#(\w+)\)", overview)) == kinds


def test_the_api_index_links_every_public_name_to_the_file_that_defines_it():
    """The site makes its API reference from these links."""
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    index = re.findall(r"^\| \[`(\w+)`\]\(\.\./([\w/]+)\.py\)", page, re.MULTILINE)
    modules = {name: path.removesuffix("/__init__").replace("/", ".") for name, path in index}
    assert modules == {
        name: f"inspector.{module}" for module, names in inspector._PUBLIC.items() for name in names
    }


PAGE = """\
```python title="where.py"
print(__file__)
```

```sh
python where.py
```

```text title="Output"
{}```

```sh
exit 2
```

A command that is not directly followed by its output does not run.

```text title="Output"
kept
```

```python
number = 6
```

```python
print(number * 7)
```

```text title="Output"
{}```
"""


def test_refreshing_a_page_rewrites_only_its_outputs(tmp_path, monkeypatch):
    # `refresh` sets this variable, and monkeypatch puts the old value back.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    page = tmp_path / "page.md"
    page.write_text(PAGE.format("", "stale\n"))
    refresh(page)
    assert page.read_text() == PAGE.format("where.py\n", "42\n")


def test_a_failing_command_leaves_the_page_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    page = tmp_path / "page.md"
    text = PAGE.format("old\n", "old\n").replace("print(__file__)", "raise ValueError")
    page.write_text(text)
    with pytest.raises(SystemExit, match="ValueError"):
        refresh(page)
    assert page.read_text() == text
