"""MkDocs hooks that add the pages from outside docs/, and adapt links to the site.

Links are written to work in the repository. On the site:

- a link to the README, the changelog or a tutorial leads to its page;
- a link from the API index to a source file leads to that name's docstring;
- a link to any other file outside docs/ becomes plain text.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]

#: The page that each file from outside docs/ becomes.
_ADDED = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    **{
        f"notebooks/{path.name}": f"notebooks/{path.stem}.md"
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    },
}
_SOURCES = {page: source for source, page in _ADDED.items()}

# Code is matched too, so that something like `table[0](x)` in it is left alone.
_CODE_OR_LINK = re.compile(
    r"^(?P<fence>`{3,}).*?^(?P=fence)$|`[^`\n]*`"
    r"|\[(?P<text>[^\[\]]*(?:\[[^\[\]]*\][^\[\]]*)*)\]\((?P<path>[^):#\s]+)(?P<anchor>#[^)\s]*)?\)",
    re.MULTILINE | re.DOTALL,
)
_API_LINK = re.compile(r"\[`(\w+)`\]\(\.\./(inspector/[\w/]+?)(?:/__init__)?\.py\)")
_OUTPUT_BLOCK = 'class="language-text highlight"><span class="filename">Output<'
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")

#: The HTML outputs of the tutorials. They are put in last, so that Markdown cannot alter them.
_html_outputs: list[str] = []


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in _ADDED.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        if source.endswith(".ipynb"):
            files.append(File.generated(config, source, content=text))
            text = _notebook_as_markdown(text)
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    source = _SOURCES.get(uri, f"docs/{uri}")
    if uri == "api.md":
        markdown = _with_api_reference(markdown)
    markdown = _CODE_OR_LINK.sub(lambda match: _site_link(match, source, uri), markdown)
    if source.endswith(".ipynb"):
        markdown += (
            "\n\n---\n\nThis page shows the saved outputs of a notebook. To use the interactive "
            f"dashboard, [download the notebook]({posixpath.basename(source)}) and run it.\n"
        )
    return markdown


def on_post_build(config: MkDocsConfig) -> None:
    """Serves each page's Markdown next to its HTML, since `llms.txt` links to those files."""
    for page in (ROOT / "docs").glob("*.md"):
        Path(config.site_dir, page.name).write_bytes(page.read_bytes())


def on_page_content(html: str, **_: object) -> str:
    # Outputs repeat the words of the findings, and would push the explanations down the results.
    html = html.replace(f"<div {_OUTPUT_BLOCK}", f"<div data-search-exclude {_OUTPUT_BLOCK}")
    return re.sub(r"<!-- output (\d+) -->", lambda match: _html_outputs[int(match[1])], html)


def _site_link(match: re.Match[str], source: str, uri: str) -> str:
    if not match["path"]:
        return match[0]
    target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["path"]))
    if target in _ADDED or target.startswith("docs/"):
        page = _ADDED.get(target, target.removeprefix("docs/"))
        relative = posixpath.relpath(page, posixpath.dirname(uri) or ".")
        return f"[{match['text']}]({relative}{match['anchor'] or ''})"
    # A link to a missing file stays, so that the strict build reports it.
    return match["text"] if (ROOT / target).exists() else match[0]


def _with_api_reference(markdown: str) -> str:
    """Appends the docstring of every name in the index, and links the index to them."""
    directives = []

    def link(match: re.Match[str]) -> str:
        identifier = f"{match[2].replace('/', '.')}.{match[1]}"
        directives.append(f"::: {identifier}")
        return f"[`{match[1]}`](#{identifier})"

    index = _API_LINK.sub(link, markdown)
    return "\n\n".join([index, "## Reference", *directives])


def _notebook_as_markdown(text: str) -> str:
    parts = []
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(source)
        elif cell["cell_type"] == "code" and source:
            parts.append(f"````python\n{source}\n````")
            parts.extend(_output_as_markdown(output) for output in cell["outputs"])
    return "\n\n".join(parts)


def _output_as_markdown(output: dict) -> str:
    data = output.get("data", {})
    if "text/html" in data:
        return _placeholder("".join(data["text/html"]))
    if "image/png" in data:
        picture = "".join(data["image/png"]).strip()
        return _placeholder(f'<img alt="Output of the cell" src="data:image/png;base64,{picture}">')
    if "application/vnd.jupyter.widget-view+json" in data:
        return "*This cell shows a widget, which needs a running notebook.*"
    if output["output_type"] == "error":
        text = f"{output['ename']}: {output['evalue']}"
    else:
        text = "".join(output.get("text") or data.get("text/plain", ""))
    text = _TERMINAL_COLOUR.sub("", text).rstrip()
    return f'````text title="Output"\n{text}\n````' if text else ""


def _placeholder(html: str) -> str:
    _html_outputs.append(f'<section class="notebook-output" data-search-exclude>{html}</section>')
    return f"<!-- output {len(_html_outputs) - 1} -->"
