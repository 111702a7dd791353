"""Settings of the manual's site. Its sources start at the repository's root, so a link works there and in a clone."""

project = "lightning_amp_guard"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "example_projects/**.md"]
exclude_patterns = [".*", "build"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = html_css_files = ["site.css"]
highlight_language = "text"

myst_heading_anchors = 3
default_role = "code"
autoclass_content = "both"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
