"""Text, Markdown, CSV and LaTeX output."""

import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from c3vd_build import compare
from c3vd_build.comparison.columns import COLUMNS
from support.commands import run_cli
from support.comparison_results import ERRORS, SIGNATURE, create_result, parse_csv, save_result

SPECIAL_NAMES = [
    "=1+1",
    "my_net&co",
    "[1] 50% {x}^2 ~$#",
    "*a|b* <i>`c` _d_ &amp;",
    '-a--b,"c"\\',
    "@café β 网",
    "a\nb",
]


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def special_name_comparison():
    metrics = "abs_rel", "sq_rel_mm", "rmse_mm", "rmse_log", "mae_mm", "log10", "silog", "delta1", "delta2", "delta3"
    return compare(
        {
            name: create_result(**dict.fromkeys(metrics, (n * ERRORS / 2).tolist()))
            for n, name in enumerate(SPECIAL_NAMES, 1)
        }
    )


def test_method_names_are_escaped(special_name_comparison):
    names = [name.replace("\n", " ") for name in SPECIAL_NAMES]
    lines = special_name_comparison.format().splitlines()
    assert all(any(line.startswith(f"  {name} ") for line in lines) for name in names)
    assert max(map(len, lines[:-1])) <= 120 and lines[-1] == f"Signature: {SIGNATURE}"
    assert "0.0856*" in lines[1] and "*" not in lines[3]

    in_csv = list(dict.fromkeys(row["method"] for row in parse_csv(special_name_comparison.format("csv"))))
    assert in_csv == [f"'{name}" if name[0] in "=-@" else name for name in names]

    tokens = MarkdownIt().enable("table").parse(special_name_comparison.format("markdown"))
    first_cells = [tokens[index + 2].children for index, token in enumerate(tokens) if token.type == "tr_open"]
    assert [[(c.type, c.content) for c in cell] for cell in first_cells[1:]] == [[("text", name)] for name in names]
    assert (
        "| =1+1 | **0.0856** [0.06" in special_name_comparison.format("markdown")
        and tokens[-1].content.strip() == SIGNATURE
    )


def test_latex_compiles_and_fits_page(special_name_comparison):
    latex = special_name_comparison.format("latex")
    assert r"{=1+1} & \textbf{0.086}" in latex and r"{my\_net\&co} & 0.171" in latex and "truth:40fd8d87" in latex
    assert_compiles(latex)


def test_latex_has_paper_headers_and_usual_columns_in_one_table():
    values = {"abs_rel": 0.12345, "sq_rel_mm": 1.23456, "rmse_mm": 4.5678, "rmse_log": 0.2, "silog": 9, "delta1": 0.9}
    path = save_result("ours.json", create_result(**{metric: [value] for metric, value in values.items()}))
    latex = run_cli("compare", path, "--format", "latex")
    assert r"{ours} & 0.123 & 1.235 & 4.57 & 0.200 & 0.900 \\" in latex
    assert all(header in latex for header in ("Abs Rel", "RMSE (mm)", r"$\delta < 1.25$"))
    assert latex.count(r"\begin{table}") == latex.count(r"\label{tab:c3vd-depth-median}") == 1
    assert r"\caption{Depth, with median scaling per frame." in latex and "SILog" not in latex
    assert "SILog" in run_cli("compare", path, "--format", "latex", "--metric", "silog", "--metric", "abs_rel")


@pytest.mark.parametrize(
    ("format_name", "marked_text"), [("text", "0.0443*"), ("markdown", "**0.0443**"), ("latex", r"\textbf{0.044}")]
)
def test_values_that_print_alike_are_marked_alike(format_name, marked_text):
    errors = {"a": 0.04431, "b": 0.04433, "c": 0.0461}
    paths = [save_result(f"{name}.json", create_result(abs_rel=[error])) for name, error in errors.items()]
    assert run_cli("compare", *paths, "--format", format_name).count(marked_text) == 2


@pytest.mark.parametrize(
    ("table", "metrics"),
    [
        ("depth.median", ["abs_rel", "sq_rel_mm", "rmse_mm", "rmse_log", "delta1"]),
        ("pose", ["ate_all_mm", "ate_mm", "rpe_mm", "rpe_degrees", "tracked"]),
        ("surface", ["accuracy_mm", "completeness_mm", "chamfer_mm", "f_1mm"]),
    ],
)
def test_default_latex_table_with_intervals_fits_page(table, metrics):
    results = {
        name: create_result(table, **dict.fromkeys(metrics, (factor * ERRORS).tolist()))
        for factor, name in enumerate(["EndoDAC", "Ours"], 1)
    }
    latex = compare(results).format("latex")
    assert latex.count(r"\begin{table}") == 1 and r"\_mm" not in latex
    assert_compiles(latex)


def test_every_latex_header_compiles_and_fits_page():
    result = create_result(**dict.fromkeys(COLUMNS, ERRORS.tolist()))
    assert_compiles(compare({"a": result, "b": result}, metric=list(COLUMNS)).format("latex"))


def assert_compiles(latex):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    Path("paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{latex}\end{{document}}", "utf-8")
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0 and "Overfull" not in log and "too large" not in log, log


def test_image_table_ranks_higher_values_first():
    def create_image_result(offset):
        psnr, ssim = (100 * ERRORS + offset).tolist(), (ERRORS - 0.5 + offset / 10).tolist()
        return create_result("image", psnr=psnr, ssim=ssim, ms_ssim=[None] * 8, frames=[4] * 8)

    comparison = compare({"worse": create_image_result(0), "better": create_image_result(1)})
    table = comparison.tables["image"]
    assert table.metrics == ["psnr", "ssim"]
    for method, row in table.rows.items():
        for estimate in row.values():
            assert estimate.low < estimate.mean < estimate.high
            assert estimate.is_best == (method == "better")
    assert "| image | psnr ↑ | ssim ↑ |" in comparison.format("markdown")
    assert r"PSNR (dB)~$\uparrow$ & SSIM~$\uparrow$" in comparison.format("latex")
