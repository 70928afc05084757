"""The column table."""

from c3vd_build.storage.schema import format_column_table
from support.constants import PROJECT_ROOT


def test_card_and_docs_have_same_column_table(dataset_template):
    page = (PROJECT_ROOT / "docs/format.md").read_text()
    assert format_column_table("triplets") in (dataset_template / "README.md").read_text()
    assert format_column_table("triplets") in page
