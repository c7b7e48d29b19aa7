"""Lets MkDocs build a site from Markdown whose links are written for the repository.

The pages at the top of the repository become pages of the site. A file outside docs/ that a page
links to, such as an example, becomes a page that lists it.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).parents[1]
_TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#]+)")
_FENCE = "`" * 4


def on_files(files: Files, config: Any) -> Files:
    """Adds the top pages and the listings, and points every page's links at them."""
    for source, page in _TOP_PAGES.items():
        text = (_ROOT / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text))

    listed: set[str] = set()
    for file in list(files.documentation_pages()):
        file.content_string = _with_site_links(file.content_string, file.src_uri, listed)
    for name in sorted(listed):
        listing = File.generated(config, _page_of(name), content=_listing(name))
        listing.inclusion = InclusionLevel.NOT_IN_NAV
        files.append(listing)
    return files


def _with_site_links(text: str, page: str, listed: set[str]) -> str:
    """Rewrites the links of a page of the site, and adds the files that need a listing."""
    folder_on_site = posixpath.dirname(page)
    folder = "" if page in _TOP_PAGES.values() else f"docs/{folder_on_site}"

    def on_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        path = _ROOT / target
        if target in _TOP_PAGES:
            return _TOP_PAGES[target]
        if not path.exists() or (target.startswith("docs/") and path.is_file()):
            return target.removeprefix("docs/")  # MkDocs reports it if it is missing
        listed.add(target)
        return _page_of(target)

    return _LINK.sub(lambda link: posixpath.relpath(on_site(link), folder_on_site or "."), text)


def _page_of(name: str) -> str:
    return f"source/{name}.md"


def _listing(name: str) -> str:
    path = _ROOT / name
    if path.is_dir():
        content = "\n".join(sorted(x.name for x in path.iterdir() if not x.name.startswith("__")))
    else:
        content = path.read_text(encoding="utf-8")
    language = {".py": "python", ".yaml": "yaml"}.get(path.suffix, "text")
    return f"# {name}\n\n{_FENCE}{language}\n{content}\n{_FENCE}\n"
