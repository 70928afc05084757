"""Exception types, and the spelling of options for Python and CLI callers."""

import inspect
import pickle
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest

import c3vd_build
from c3vd_build.errors import (
    BadInput,
    C3VDError,
    CorruptDatasetError,
    OptionStyle,
    format_option,
    option_style,
    translate_errors,
)
from c3vd_build.utils.executors import create_process_pool, create_thread_pool, map_in_threads, wrap_executor

STYLES_AND_SPELLINGS = [(OptionStyle.KEYWORD, "pose_unit="), (OptionStyle.FLAG, "--pose-unit")]


def find_error_types():
    error_types = set()
    for module_info in pkgutil.walk_packages(c3vd_build.__path__, "c3vd_build."):
        if not module_info.name.endswith(".__main__"):
            classes = inspect.getmembers(import_module(module_info.name), inspect.isclass)
            error_types.update(cls for _, cls in classes if issubclass(cls, C3VDError))
    return error_types


def test_every_error_type_survives_pickling():
    error_types = find_error_types()
    assert {C3VDError, BadInput, c3vd_build.BuildFailed} <= error_types
    for error_type in error_types:
        # Constructors differ between subclasses, and unpickling must not depend on them.
        error = error_type.__new__(error_type)
        C3VDError.__init__(error, "Message.", "Hint.")
        error.extra_attribute = 7
        restored = pickle.loads(pickle.dumps(error))
        assert type(restored) is error_type
        assert (restored.message, restored.hint, restored.extra_attribute) == ("Message.", "Hint.", 7)
        assert (restored.args, str(restored)) == (error.args, str(error))


@pytest.mark.parametrize(
    ("message", "hint", "expected"), [("A.", None, "A."), ("A.", "B.", "A. B."), ("A:\n  a", "B.", "A:\n  a\nB.")]
)
def test_str_joins_message_and_hint(message, hint, expected):
    assert str(BadInput(message, hint)) == expected


def test_corrupt_dataset_error_names_path_and_verify_command():
    error = CorruptDatasetError.from_path(Path("shard.parquet"))
    assert "shard.parquet" in error.message
    assert "c3vd-build verify" in error.hint


def test_translate_errors_chains_cause():
    cause = ValueError("invalid")
    with pytest.raises(BadInput) as raised, translate_errors(lambda error: BadInput(str(error))):
        raise cause
    assert raised.value.__cause__ is cause


@pytest.mark.parametrize(("error_type", "replacement"), [(ValueError, None), (MemoryError, BadInput("A."))])
def test_translate_errors_propagates_untranslated_errors(error_type, replacement):
    with pytest.raises(error_type), translate_errors(lambda error: replacement):
        raise error_type


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["pose_unit"], "pose_unit=", "--pose-unit"),
        (["unit", "mm"], "unit='mm'", "--unit mm"),
        (["overwrite", True], "overwrite=True", "--overwrite"),
        (["first_frame", 0], "first_frame=0", "--first-frame 0"),
        (["stride", 1], "stride=1", "--stride 1"),
        (["include", "c1_*"], "include='c1_*'", "--include 'c1_*'"),
    ],
)
def test_format_option_uses_current_style(arguments, keyword, flag):
    with option_style.set(OptionStyle.FLAG):
        assert format_option(*arguments) == flag
    assert format_option(*arguments) == keyword


@pytest.mark.parametrize("create_pool", [create_thread_pool, create_process_pool])
def test_pool_workers_use_style_of_caller(create_pool):
    with create_pool(2) as pool:
        for style, expected in STYLES_AND_SPELLINGS:
            with option_style.set(style):
                assert list(pool.run_jobs(format_option, [(0, "pose_unit")])) == [(0, expected)]


@pytest.mark.parametrize(("style", "expected"), STYLES_AND_SPELLINGS)
def test_map_in_threads_uses_style_of_caller(style, expected):
    with option_style.set(style):
        assert list(map_in_threads(format_option, ["pose_unit"] * 3, thread_count=2)) == [expected] * 3


def test_wrapped_executor_uses_style_of_caller_only_during_job():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()  # starts the thread before the style is set
        with option_style.set(OptionStyle.FLAG), wrap_executor(executor) as pool:
            assert list(pool.run_jobs(format_option, [(0, "unit")])) == [(0, "--unit")]
        assert executor.submit(format_option, "unit").result() == "unit="
