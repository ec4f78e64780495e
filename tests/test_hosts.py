"""Colab, machines with no notebook packages, and the paths of other systems."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from inspector.model import Location
from inspector.observe import sources

ROOT = Path(__file__).parents[1]
WITHOUT_NOTEBOOKS = """
import sys
for name in "IPython ipywidgets traitlets anywidget ipykernel comm pygments graphviz".split():
    sys.modules[name] = None
from inspector.cli import main
open("job.py", "w").write('''
import torch, inspector
with inspector.record() as rec:
    for n in (2, 2, 3):
        torch.compile(torch.sin, backend="aot_eager")(torch.ones(n))
print(rec)
''')
sys.exit(main(sys.argv[1:]))
"""
IN_COLAB = """
import sys, types
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

widgets = types.SimpleNamespace(_installed_url=None)
enable = lambda: setattr(widgets, "_installed_url", "manager.js")
output = types.SimpleNamespace(enable_custom_widget_manager=enable, _widgets=widgets)
sys.modules["google.colab.output"] = output
import inspector.explorer.panel
assert widgets._installed_url

shell = InteractiveShell.instance()
shell.display_formatter.active_types = ["text/plain", "text/html"]
with inspector.record() as rec, capture_output() as shown:
    rec._ipython_display_()
print(shown.outputs[-1].metadata)
"""


def python(program, *arguments, cwd=None):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_installing_upgrades_nothing_on_colab():
    lines = (ROOT / ".ci/versions-colab.txt").read_text().splitlines()
    colab = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    shared = [each for each in map(Requirement, project["dependencies"]) if each.name in colab]
    assert len(shared) == 6
    assert [each.name for each in shared if colab[each.name] not in each.specifier] == []


@pytest.mark.slow
@pytest.mark.portable
def test_recording_needs_no_notebook_package(tmp_path):
    for arguments in (["run", "job.py"], ["show", "job.inspector"]):
        assert "1 hit, 1 compile, 1 recompile" in python(
            WITHOUT_NOTEBOOKS, *arguments, cwd=tmp_path
        )


@pytest.mark.slow
def test_colab_is_told_to_use_its_custom_widget_manager():
    assert "'custom_widget_manager': {'url': 'manager.js'}" in python(IN_COLAB)


@pytest.mark.parametrize(
    ("file", "owner"),
    [
        (r"C:\Users\a\.venv\Lib\site-packages\transformers\trainer.py", "transformers"),
        (r"D:\conda\envs\ml\lib\site-packages\torch\nn\modules\linear.py", "torch"),
        (r"C:\Users\a\AppData\Local\Programs\Python\Python312\Lib\contextlib.py", "python"),
        (r"c:\Users\a\miniconda3\envs\ml\lib\logging\__init__.py", "python"),
        (r"C:\hostedtoolcache\windows\Python\3.12.1\x64\Lib\copy.py", "python"),
        (r"C:\Users\a\project\Lib\model.py", "user"),
        (r"C:\Users\a\python\project\lib\model.py", "user"),
        ("/Library/Frameworks/Python.framework/Versions/3.12/lib/python3.12/copy.py", "python"),
        ("/Users/a/Library/Python/3.11/lib/python/site-packages/peft/lora.py", "peft"),
        ("/opt/homebrew/lib/python3.13/site-packages/timm/layers/drop.py", "timm"),
        ("/usr/local/lib/python3.13/dist-packages/diffusers/unet.py", "diffusers"),
        ("/Users/a/project/lib/model.py", "user"),
    ],
)
def test_whose_file_it_is(file, owner):
    assert (sources.library_of(file) or ("user" if sources.is_users(file) else "python")) == owner
    assert Location(file, 1).label == file.replace("\\", "/").rpartition("/")[2]
