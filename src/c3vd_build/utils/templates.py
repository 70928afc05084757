"""Rendering the Jinja templates of the dataset card, the preview and the report."""

from functools import cache
from typing import TYPE_CHECKING, Any

from c3vd_build.utils.text import format_byte_size, format_count

if TYPE_CHECKING:
    from jinja2 import Environment


def render_template(template_name: str, **values: Any) -> str:
    return _create_environment().get_template(template_name).render(values)


@cache
def _create_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape  # slow to import

    environment = Environment(
        loader=PackageLoader("c3vd_build"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"byte_size": format_byte_size, "counted": format_count, "thousands": "{:,}".format}
    return environment
