"""The saved tutorials can be read without a kernel. scripts/refresh_notebooks.py writes them."""

import json
import re
from base64 import b64decode
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
#: A cell that uses the magic, or ends with a variable, a view or a call to the package.
SHOWS_SOMETHING = re.compile(
    r"\A%%?inspect|^([\w.]+(\[.*\])?|(inspector\.\w+|\w+\.view)\(.*\))\Z", re.MULTILINE
)

pytestmark = [
    pytest.mark.portable,
    pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem),
]


def test_every_dashboard_is_saved_as_a_small_picture(path):
    for cell in json.loads(path.read_bytes())["cells"]:
        source = "".join(cell["source"])
        bundles = [output["data"] for output in cell.get("outputs", []) if "data" in output]
        for bundle in bundles:
            # GitHub would show HTML without its styles, and a widget not at all.
            assert bundle.keys() <= {"text/plain", "image/png"}, source
        pictures = [b64decode(bundle["image/png"]) for bundle in bundles if "image/png" in bundle]
        assert all(len(picture) < 100_000 for picture in pictures), source
        if cell["cell_type"] == "code" and SHOWS_SOMETHING.search(source):
            assert pictures, source


def test_no_widget_state_or_temporary_path_is_saved(path):
    notebook = json.loads(path.read_bytes())
    assert "widgets" not in notebook["metadata"]
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("image/png", None)  # Base64 can spell anything.
    assert "/tmp/" not in json.dumps(notebook)
