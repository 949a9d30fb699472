"""The site's settings. Its pages are the repository's own, so that a link works in both.

The README is the front page, and its table of pages is the menu.
"""

import re
import shutil
from pathlib import Path

import gradstep as gs

project, release = "gradstep", gs.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "runs", "site"]  # or every file in them is visited
myst_heading_anchors = 3
smartquotes = False  # options such as "auto" and --data are to be copied

default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"
copybutton_exclude = ".gp, .go"  # prompts and output

html_theme, html_title = "furo", f"gradstep {release}"
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}  # fits 100 columns
html_show_copyright = html_copy_source = False

# Methods by which the library's own parts reach each other.
INTERNAL = "strategy, source, writer_for, writer, is_due, number, updates_if_applied, parts_of"


def expand(app, page, source):
    if page == root_doc:
        rows = re.findall(r"^\| \[(.*)\]\((.*)\.md\) \|", source[0], re.MULTILINE)
        menu = "\n".join(f"{title} <{path}>" for title, path in rows)
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{menu}\n```\n"
    if page == "docs/api":
        source[0] = re.sub(r"^- `(gradstep\.[\w.]+)`$", entry, source[0], flags=re.MULTILINE)


def entry(match):
    name = match[1]
    if name.split(".")[-1].islower() and ".schedules." not in name:
        return f"```{{eval-rst}}\n.. autofunction:: {name}\n```"
    if name == "gradstep.Report":  # which only a step builds
        name += "()"
    is_plain = is_optimizer(name) or name.endswith("TensorReport") or ".integrations." in name
    members = "" if is_plain else f"   :members:\n   :exclude-members: {INTERNAL}\n"
    return f"```{{eval-rst}}\n.. autoclass:: {name}\n{members}```"


def is_optimizer(name):
    return gs.Optimizer in getattr(getattr(gs, name.split(".")[-1], None), "__mro__", ())[1:]


def link_to_shared_options(app, what, name, obj, options, lines):
    """`help` repeats them for each class. Here they are one click away."""
    if is_optimizer(name):
        link = "The other keywords are those of :class:`gradstep.Optimizer`."
        lines[lines.index("Keyword Args:") : lines.index("Example:")] = [link, ""]


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", expand)
    app.connect("autodoc-process-docstring", link_to_shared_options, priority=0)
    app.connect("build-finished", add_index)
