"""Sphinx's settings for the site that ``make docs`` builds.

The source directory is the repository's root, so that a link between the README and a page means
the same on the site as on GitHub. The pages stay plain Markdown: the functions below add what only
Sphinx needs while it reads them.
"""

import os
import re
import shutil
from pathlib import Path

from docutils import nodes
from numpy.typing import ArrayLike
from sphinx.application import Sphinx
from sphinx.util.typing import stringify_annotation

# Autodoc imports the trainers, and some libraries that they import would contact the model hub.
os.environ["HF_HUB_OFFLINE"] = "1"

project = html_title = "Lockstep"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/tutorials/*.md"]
exclude_patterns = [".*", "bin", "build", "dist"]  # Sphinx would search these large directories.
myst_heading_anchors = 6  # Every heading gets the anchor that GitHub gives it.
smartquotes_action = "D"  # Only dashes: the quotes in a docstring are often Python's.
highlight_language = "text"

default_role = "literal"
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autoclass_content = "both"
napoleon_use_ivar = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
html_domain_indices = False


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("source-read", caption_files)
    app.connect("source-read", unlink_directories)
    app.connect("autodoc-skip-member", skip_members_of_other_libraries)
    app.connect("autodoc-process-signature", shorten_array_like)
    app.connect("doctree-resolved", hide_private_modules)
    app.connect("build-finished", write_home_page)


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Make a group in the sidebar from each row of the README's last table.

    Tutorials that the table does not link to come first, and any other such page comes last.
    """
    if page != root_doc:
        return
    table = re.findall(r"(?:^\|.*\n)+", source[0], re.M)[-1]
    unlisted = sorted(app.env.found_docs - {root_doc})
    groups: dict[str, list[str]] = {"Tutorials": []}
    for row in table.splitlines():
        for linked in re.findall(r"\]\(([^)#]+)\.md[)#]", row):
            if linked in unlisted:
                unlisted.remove(linked)
                groups.setdefault(row.split("|")[1].strip(" *`"), []).append(linked)
    for other in unlisted:
        caption = "Tutorials" if other.startswith("docs/tutorials/") else "Reference"
        groups.setdefault(caption, []).append(other)
    for caption, pages in groups.items():
        if pages:
            lines = ["```{toctree}", ":hidden:", f':caption: "{caption}"', *pages, "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def caption_files(app: Sphinx, page: str, source: list[str]) -> None:
    """Show the file's name above a block whose fence is like ``python title="train.py"``."""
    directive = r"```{code-block} \1\n:caption: '`\2`'\n"
    source[0] = re.sub(r'^```(\w+) title="(.+)"$', directive, source[0], flags=re.M)


def unlink_directories(app: Sphinx, page: str, source: list[str]) -> None:
    """Keep only the text of a link to one of the repository's directories, which has no page."""

    def replace(link: re.Match[str]) -> str:
        return link[1] if Path(app.srcdir, page).parent.joinpath(link[2]).is_dir() else link[0]

    source[0] = re.sub(r"\[([^][]+)\]\(([\w./-]+)\)", replace, source[0])


def skip_members_of_other_libraries(
    app: Sphinx, kind: str, name: str, member: object, skip: bool, options: object
) -> bool | None:
    """Leave out what a class inherits from DataLoader, Trainer and the like."""
    if not callable(member) and not hasattr(type(member), "__get__"):
        return None  # Autodoc shows a plain attribute only if it has a comment of its own.
    function = member.fget if isinstance(member, property) else member
    module = getattr(function, "__module__", None) or ""
    return None if module.partition(".")[0] == "lockstep" else True


def shorten_array_like(
    app: Sphinx, kind: str, name: str, member: object, options: object, arguments: str, result: str
) -> tuple[str, str] | None:
    """Write NumPy's ArrayLike by its name, where autodoc would spell out a long union."""
    if not arguments:
        return None
    return arguments.replace(stringify_annotation(ArrayLike, "smart"), "ArrayLike"), result


def hide_private_modules(app: Sphinx, document: nodes.document, page: str) -> None:
    """Remove the tooltip of a link to a type, if it names the private module that has the type."""
    for link in document.findall(nodes.reference):
        if link.get("reftitle", "").startswith("lockstep._"):
            del link["reftitle"]


def write_home_page(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))
