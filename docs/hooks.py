"""For MkDocs: the README as the first page, the notebooks as pages, and formulas as MathML, which needs no script."""

import html
import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parent.parent
MODULES = "capture|gram|io|measures|objectives|plot|pretrained|stats|streaming"


class PlainDocstrings(griffe.Extension):
    """Docstrings are written for `help`: examples have no fence, and a star is a norm's, not emphasis."""

    def on_instance(self, *, obj, **_):
        if obj.path == "jaxsim":  # The page introduces this module itself.
            obj.docstring = None
        if obj.docstring:
            paragraphs = obj.docstring.value.split("\n\n")
            marked = (f"```pycon\n{p}\n```" if p.startswith(">>>") else p.replace("‖*", "‖\\*") for p in paragraphs)
            obj.docstring.value = "\n\n".join(marked)


def on_files(files, config):
    sources = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
    pages = {name: (ROOT / source).read_text("utf-8").replace("](docs/", "](") for name, source in sources.items()}
    for path in ROOT.glob("notebooks/*.ipynb"):
        text, resources = MarkdownExporter().from_filename(path, {"unique_key": path.stem})
        pages |= {
            f"notebooks/{name}": content for name, content in {f"{path.stem}.md": text, **resources["outputs"]}.items()
        }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def with_docstrings(section):
    """Append a module's docstrings to its section of api.md, which stays readable without them."""
    module = section.partition("\n")[0]
    directive = f"\n::: {module}\n"
    if module == "jaxsim":
        directive += f'    options:\n      filters: ["!^_", "!^({MODULES})$"]\n'
    return section + directive


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        introduction, *sections = markdown.split("\n## ")
        return "\n## ".join([introduction, *map(with_docstrings, sections)])
    if page.file.src_uri.startswith("notebooks/"):
        return markdown.replace("](../docs/", "](../")
    return re.sub(r"\]\((?:\.\./)?(notebooks/\w+)\.ipynb\)", r"](\1.md)", markdown)


def on_page_content(content, **_):
    def rendered(match):
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(r'<(span|div) class="arithmatex">(.*?)</\1>', rendered, content, flags=re.DOTALL)
