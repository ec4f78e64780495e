"""Runs the examples in pages of the docs, and writes their real output into those pages.

    python scripts/refresh_docs.py [PAGE ...]

Without arguments it refreshes every page that shows an output. The fenced blocks of a page are
handled from top to bottom, in a temporary folder and with an empty disk cache:

    ```python                     Runs. All such blocks of a page share their variables.
    ```python title="train.py"    Is saved under that name, for a later command to use.
    ```sh                         Runs, if an output block follows it directly.
    ```text title="Output"        Is replaced by what the block directly above it printed.

Use ```py for a fragment that cannot run. A command's output includes its stderr.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]*)")?[^\n]*\n(?P<code>.*?)^```$',
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Example:
    """A block of Python or shell code in a page."""

    language: str
    code: str
    #: The name under which the code is saved, if it is a script and not run directly.
    file: str | None
    #: Where the text of its output block starts and ends in the page, if it has one.
    output_span: tuple[int, int] | None


def find_examples(text: str) -> list[Example]:
    """Returns a page's Python blocks, and those of its shell blocks that show an output."""
    blocks = list(_BLOCK.finditer(text))
    examples = []
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        has_output = (
            following is not None
            and (following["language"], following["title"]) == ("text", "Output")
            and not text[block.end() : following.start()].strip()
        )
        span = following.span("code") if has_output else None
        if block["language"] == "python":
            examples.append(Example("python", block["code"], block["title"], span))
        elif block["language"] == "sh" and has_output:
            examples.append(Example("sh", block["code"], None, span))
    return examples


def run_examples(examples: list[Example]) -> list[str]:
    """Runs the examples in the current folder, and returns what each one printed."""
    variables = {"__name__": "__main__"}
    outputs = []
    count = 0
    for example in examples:
        if example.file:
            Path(example.file).write_text(example.code, encoding="utf-8")
            outputs.append("")
        elif example.language == "sh":
            outputs.append(_run_command(example.code))
        else:
            # A file for each block, so that a line number in an output counts from its top.
            count += 1
            path = Path("example.py" if count == 1 else f"example{count}.py").resolve()
            path.write_text(example.code, encoding="utf-8")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(example.code, path, "exec"), variables)
            outputs.append(printed.getvalue())
    return outputs


def _run_command(command: str) -> str:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-e", "-c", command],
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    # Status 1 is an answer, such as "the second run is worse", unless Python crashed.
    if done.returncode not in (0, 1) or "Traceback (most recent call last)" in done.stdout:
        sys.exit(f"{command.strip()} failed with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def _without_local_paths(output: str, folder: Path) -> str:
    for path, name in [
        (f"{folder}{os.sep}", ""),
        (str(folder), "."),
        (sysconfig.get_path("purelib"), "site-packages"),
        (sys.executable, "python"),
        (f"{ROOT}{os.sep}", ""),
    ]:
        output = output.replace(path, name)
    for path in (tempfile.gettempdir(), str(Path.home()), sys.prefix):
        if f"{path}{os.sep}" in output:
            sys.exit(f"An output has a path under {path}:\n{output}")
    return "".join(f"{line.rstrip()}\n" for line in output.strip("\n").splitlines())


def refresh(page: Path) -> None:
    """Runs one page's examples in this process, and rewrites its output blocks."""
    examples = find_examples(page.read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        folder = Path.cwd()
        # Entries from other runs would change the compile times, and add findings.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / ".inductor")
        outputs = run_examples(examples)

    # The page is read again, so that prose which was edited in the meantime is kept.
    text = page.read_text(encoding="utf-8")
    current = find_examples(text)
    if [example.code for example in current] != [example.code for example in examples]:
        sys.exit(f"The examples of {page.name} changed while they ran.")
    for example, output in reversed(list(zip(current, outputs, strict=True))):
        if example.output_span:
            if not output.strip():
                sys.exit(f"This example in {page.name} printed nothing:\n{example.code}")
            start, end = example.output_span
            text = text[:start] + _without_local_paths(output, folder) + text[end:]
    page.write_text(text, encoding="utf-8")
    print(f"Refreshed {page.name}")


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    pages = [Path(argument).resolve() for argument in arguments] or [
        page
        for page in PAGES
        if any(example.output_span for example in find_examples(page.read_text(encoding="utf-8")))
    ]
    if len(pages) == 1:
        refresh(pages[0])
        return 0
    # A process for each page, so that no page sees another's graphs or settings.
    failed = [page for page in pages if subprocess.run([sys.executable, __file__, page]).returncode]
    for page in failed:
        print(f"Could not refresh {page.name}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
