"""Run a command in the project's virtual environment, which is created in .venv on first use.

python3 scripts/run.py c3vd-build demo out
python3 scripts/run.py pytest
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

# An older Python must reach the version check in main, so this file uses no syntax or annotation newer than 3.7.
MIN_PYTHON_VERSION = (3, 14)
ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
LOCK_FILE = "requirements.lock"


def get_scripts_directory() -> str:
    return sysconfig.get_path("scripts", "venv", vars={"base": str(VENV)})


def describe_interpreter(python: str) -> bytes:
    """Return the version and the installation directory of `python`, which a venv shares with its creator."""
    code = "import os, sys; print(sys.version, os.path.realpath(sys.base_prefix))"
    return subprocess.run([python, "-I", "-c", code], capture_output=True).stdout


def is_venv_from_this_python() -> bool:
    python = shutil.which("python", path=get_scripts_directory())  # None if its interpreter was uninstalled
    return python is not None and describe_interpreter(python) == describe_interpreter(sys.executable)


def remove_venv() -> None:
    # A link's target or a conda environment may have other users.
    if VENV.is_symlink() or not (VENV / "pyvenv.cfg").exists():
        sys.exit(f"{VENV} does not use {sys.executable}, and is a link or not a venv. Rename it, then run this again.")
    print(f"Recreating {VENV} for Python {platform.python_version()}: another Python created it.", file=sys.stderr)
    shutil.rmtree(VENV)


def install_project(target: str) -> None:
    """Install the requirement `target` at the locked versions, unless it is installed already."""
    inputs = [(ROOT / name).read_bytes() for name in ("pyproject.toml", LOCK_FILE)]
    stamp = VENV / f"installed-{hashlib.sha256(b''.join([target.encode(), *inputs])).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV} ...", file=sys.stderr)
    if not shutil.which("pip", path=get_scripts_directory()):  # also a venv from uv, which has no pip
        venv.create(VENV.resolve(), with_pip=True, symlinks=os.name != "nt")
    pip = [Path(get_scripts_directory(), "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, "--constraint", LOCK_FILE, "--editable", target], cwd=ROOT):
        sys.exit("The installation failed; pip's message is above.")
    stamp.touch()


def main() -> int:
    if sys.version_info < MIN_PYTHON_VERSION:
        required = ".".join(map(str, MIN_PYTHON_VERSION))
        sys.exit(
            f"c3vd-build requires Python {required} or later, but {sys.executable} is {platform.python_version()}. "
            f"Run this script with python{required} or a later version."
        )
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    program, *arguments = sys.argv[1:]
    if any(VENV.glob("*")) and not is_venv_from_this_python():
        remove_venv()
    install_project("." if program == "c3vd-build" else ".[dev]")

    scripts_directory = get_scripts_directory()
    executable = shutil.which(program, path=scripts_directory)
    if executable is None:
        sys.exit(f"{scripts_directory} has no program {program!r}. Expected one such as c3vd-build, pytest or python.")
    path = f"{scripts_directory}{os.pathsep}{os.environ.get('PATH', '')}"
    process = subprocess.Popen([executable, *arguments], env={**os.environ, "PATH": path})
    try:
        return process.wait()
    except KeyboardInterrupt:  # the command received the same SIGINT and is cleaning up
        return process.wait()


if __name__ == "__main__":
    sys.exit(main())
