"""The Python reference and `help()` show every keyword, and the defaults."""

import inspect

import pytest

import generate_python_reference
from c3vd_build import Scorer, build, evaluate
from c3vd_build.config.options import Options
from c3vd_build.evaluation.scorer import ScorerOptions


@pytest.mark.parametrize(("member", "options"), [(build, Options), (evaluate, ScorerOptions), (Scorer, ScorerOptions)])
def test_docstring_and_reference_name_every_option(member, options):
    docstring = inspect.getdoc(member)
    section = generate_python_reference.render_page().split(f"### {member.__name__}\n")[1].split("\n##")[0]
    for name in options.__annotations__:
        assert f"`{name}`" in section and (f"`{name}`" in docstring or f"    {name}: " in docstring), name


@pytest.mark.parametrize(
    "expected",
    [
        "decode_row(row, size=None, *, crop=False)",
        "compare(*results, metric=None, group=None)",
        'Scorer(out, split="test", **options)',
        "`result(*, partial=False)`",
        "`get_item(sequence, frame_idx)`",
        "| `size` | `512` |",
    ],
)
def test_reference_shows_keyword_only_parameters_and_defaults(expected):
    assert expected in generate_python_reference.render_page()
