"""MkDocs hooks that let the same Markdown work on a git host and in the built site.

MkDocs publishes only what is in docs/. These hooks add the README as the home page, and a page for
each file or folder of the repository that the manual links to, such as an example.
"""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# The path of a relative link, without its anchor. In code, `table[key](argument)` looks the same,
# so a match counts only if the path exists.
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = ROOT / "README.md"
    files.append(File.generated(config, "index.md", abs_src_path=str(readme)))
    linked = {
        (page.parent / link).resolve()
        for page in [readme, *DOCS.glob("*.md")]
        for link in LINK.findall(page.read_text())
    }
    for path in sorted(linked):
        if path.exists() and not files.get_file_from_path(place_in_site(path)):
            files.append(File.generated(config, place_in_site(path), content=listing(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.abs_src_path is None:  # a listing, which has no links
        return markdown
    folder = Path(page.file.abs_src_path).parent

    def moved(link: re.Match[str]) -> str:
        path = (folder / link[0]).resolve()
        return place_in_site(path) if path.exists() else link[0]

    return LINK.sub(moved, markdown)


def place_in_site(path: Path) -> str:
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS) and path.suffix != ".py":
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}.md"


def listing(path: Path) -> str:
    """A page with the text of a file, or with the names in a folder."""
    if path.is_dir():
        text = "\n".join(sorted(child.name for child in path.iterdir()))
    else:
        text = path.read_text()
    language = path.suffix.lstrip(".") or "text"
    return f"# `{path.relative_to(ROOT)}`\n\n````{language}\n{text}\n````\n"


class ExamplesAsCode(griffe.Extension):
    """Renames the section `Example:`, since griffe shows `>>>` as code only under `Examples:`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
