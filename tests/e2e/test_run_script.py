"""scripts/run.py, on a project without dependencies, so that pip needs no index."""

import ast
import os
import shutil
import sys
import tomllib
import zipfile

import pytest

from support.commands import run_subprocess
from support.constants import PROJECT_ROOT, requires_linux

pytestmark = requires_linux
SCRIPT = PROJECT_ROOT / "scripts/run.py"
WHEEL = "empty-1-py3-none-any.whl"
BUILD_BACKEND = f"""
import shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy("{WHEEL}", wheel_directory)
    return "{WHEEL}"
"""


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "scripts").mkdir(parents=True)
    shutil.copy(SCRIPT, root / "scripts")
    (root / "requirements.lock").touch()
    (root / "backend.py").write_text(BUILD_BACKEND)
    (root / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    with zipfile.ZipFile(root / WHEEL, "w") as wheel:
        wheel.writestr("empty-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: empty\nVersion: 1\n")
        wheel.writestr("empty-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("empty-1.dist-info/RECORD", "")
    return root


def run_script(project, *arguments, exit_code=0):
    command = [sys.executable, project / "scripts/run.py"]
    return run_subprocess(*arguments, exit_code=exit_code, command=command, env=os.environ | {"PIP_NO_INDEX": "1"})


def create_venv_of_other_python(directory):
    (directory / "bin").mkdir(parents=True)
    (directory / "pyvenv.cfg").write_text("version = 3.11.7\n")
    (directory / "user_package.py").touch()
    (directory / "bin/python").write_text("#!/bin/sh\necho 3.11.7 /usr\n")
    (directory / "bin/python").chmod(0o755)


def test_venv_of_other_python_is_recreated_once(project):
    user_package = project / ".venv/user_package.py"
    create_venv_of_other_python(project / ".venv")
    output = run_script(project, "python", "-c", "import sys; print(sys.version, sys.prefix)")
    assert f"{sys.version} {project / '.venv'}" in output
    assert not user_package.exists()

    user_package.touch()
    assert run_script(project, "python", "-c", "raise SystemExit(7)", exit_code=7) == ""
    assert user_package.exists()
    assert "scripts/run.py pytest" in run_script(project, "--help", exit_code=1)
    assert "'pytets'" in run_script(project, "pytets", exit_code=1)


@pytest.mark.parametrize("case", ["link", "link without interpreter", "conda"])
def test_shared_environment_is_not_deleted(project, tmp_path, case):
    venv = project / ".venv"
    if case == "conda":
        create_venv_of_other_python(venv)
        (venv / "pyvenv.cfg").unlink()
    else:
        create_venv_of_other_python(tmp_path / "shared")
        venv.symlink_to(tmp_path / "shared")
    if case == "link without interpreter":
        (venv / "bin/python").unlink()
    assert str(venv) in run_script(project, "python", "-V", exit_code=1)
    assert (venv / "user_package.py").exists()


def test_older_python_gets_required_version_in_error(project):
    required = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]["requires-python"].removeprefix(
        ">="
    )
    create_venv_of_other_python(project / ".venv")
    code = "import runpy, sys; sys.version_info = (3, 13, 9); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    message = run_subprocess("-c", code, project / "scripts/run.py", "pytest", exit_code=1, command=[sys.executable])
    assert f"Python {required} or later" in message
    assert (project / ".venv/user_package.py").exists()
    ast.parse(SCRIPT.read_text(), feature_version=(3, 7))
