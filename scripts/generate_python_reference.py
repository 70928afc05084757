"""Generate docs/python.md from the package's docstrings: python scripts/generate_python_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import c3vd_build
from c3vd_build import errors
from c3vd_build.config.options import DEFAULTS, Options
from c3vd_build.evaluation.scorer import ScorerOptions

PAGE_PATH = Path(__file__).parents[1] / "docs/python.md"
HEADER = """\
# Python reference

These names are imported from `c3vd_build`, and have type annotations. Parameters after `*` are keyword-only, and a
callback whose default is `...` does nothing. `help()` describes each parameter, the return value and the errors.
`scripts/generate_python_reference.py` generates this page from the source."""
BUILD_OPTIONS_INTRODUCTION = """\
`options` are the keywords below, which [Commands and settings](commands.md) describes. A keyword that is omitted or
None takes its value from the config, then from the dataset's stored settings, and then from this table."""
LOADER_METHODS_INTRODUCTION = """\
`ClipDataset`, `FrameDataset` and `TripletDataset` support `len()`, iteration, integer indices and slices.
Their `index` lists the (sequence, frame index) of each item."""
ERRORS_INTRODUCTION = """\
Every error is a `C3VDError`, has a `message` and an optional `hint`, and can be pickled. A message names an option as a
keyword (`unit=`) in Python, and as a flag (`--unit`) on the command line. `BadInput`, `BadSettings`, `BuildFailed` and
`C3VDError` are imported from `c3vd_build`, and the others from `c3vd_build.errors`."""
MAX_SIGNATURE_WIDTH = 100


def get_summary(member):
    return " ".join(inspect.getdoc(member).split("\n\n")[0].split())


def get_parameter_descriptions(member):
    section = inspect.getdoc(member).partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(description.split()) for name, description in entries}


def is_error(member):
    return isinstance(member, type) and issubclass(member, c3vd_build.C3VDError)


def format_value(value):
    return "..." if callable(value) else repr(value).replace("'", '"')


def format_signature(name, member):
    """Return the signature with its defaults, without `self` and the type annotations."""
    parameters = []
    for parameter in inspect.signature(member).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={format_value(parameter.default)}"
        if parameter.name != "self":
            parameters.append(prefix + parameter.name + default)
    return f"{name}({', '.join(parameters)})"


def format_table(headers, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headers, ["---"] * len(headers), *rows])


def format_methods(cls):
    methods = inspect.getmembers(cls, inspect.isfunction)
    rows = [(f"`{format_signature(name, method)}`", get_summary(method)) for name, method in methods if name[0] != "_"]
    return format_table(["Method", "Description"], rows)


def format_options(member):
    """Return the paragraphs that list the `**options` keywords of `member`, if it has any."""
    if member is c3vd_build.build:
        rows = [(f"`{name}`", f"`{format_value(getattr(DEFAULTS, name))}`") for name in Options.__annotations__]
        return [BUILD_OPTIONS_INTRODUCTION, format_table(["Keyword", "Default"], rows)]
    if member is c3vd_build.Scorer:
        descriptions = get_parameter_descriptions(member)
        rows = [(f"`{name}`", descriptions[name]) for name in ScorerOptions.__annotations__]
        introduction = "`options` are the keywords below. Each is optional, and all but `step` default to None."
        return [introduction, format_table(["Keyword", "Description"], rows)]
    if member is c3vd_build.evaluate:
        keywords = ", ".join(f"`{name}`" for name in ScorerOptions.__annotations__)
        return [f"`options` are the keywords of [`Scorer`](#scorer): {keywords}."]
    return []


def format_callable(name, member):
    signature = textwrap.fill(format_signature(name, member), MAX_SIGNATURE_WIDTH, subsequent_indent="    ")
    # The language is `py`, because the tests run each `python` block as an example.
    return [f"### {name}", f"```py\n{signature}\n```", get_summary(member), *format_options(member)]


def format_result_type(name, member):
    fields = [] if issubclass(member, dict) else list(member.__annotations__)
    field_list = f" Its fields are `{'`, `'.join(fields)}`." if fields else ""
    lines = [f"- `{name}`: {get_summary(member)}{field_list}"]
    if member is c3vd_build.Comparison:
        lines.append(f"  - `{format_signature('format', member.format)}`: {get_summary(member.format)}")
    return "\n".join(lines)


def render_page():
    members = {name: getattr(c3vd_build, name) for name in dir(c3vd_build)}
    functions, loaders, result_types = [], [], []
    for name, member in members.items():
        if inspect.isfunction(member):
            functions += format_callable(name, member)
        elif name.endswith("Dataset"):
            loaders += format_callable(name, member)
        elif member is not c3vd_build.Scorer and not is_error(member):
            result_types.append(format_result_type(name, member))
    error_types = [
        f"- `{name}`: {get_summary(member)}"
        for name, member in sorted((members | vars(errors)).items())
        if is_error(member)
    ]
    paragraphs = [HEADER, "## Functions", *functions, "## Classes", *loaders]
    paragraphs += ["### Loader methods", LOADER_METHODS_INTRODUCTION, format_methods(c3vd_build.FrameDataset)]
    paragraphs += [*format_callable("Scorer", c3vd_build.Scorer), format_methods(c3vd_build.Scorer)]
    paragraphs += ["## Results and items", "\n".join(result_types)]
    paragraphs += ["## Errors", ERRORS_INTRODUCTION, "\n".join(error_types)]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
