"""Merging of the defaults, the config files and the explicit options, in increasing precedence."""

import logging
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, get_args

import msgspec

from c3vd_build.catalog.tags import validate_tag_patterns
from c3vd_build.config.options import DEFAULTS, Layout, Settings, View
from c3vd_build.config.splits import strip_frame_range
from c3vd_build.errors import BadSettings, format_option
from c3vd_build.utils.file_status import is_directory, is_file
from c3vd_build.utils.text import format_list

_logger = logging.getLogger(__name__)

Config = str | os.PathLike[str]
Configs = Config | Sequence[Config] | None

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PINHOLE_ONLY_KEYS = ("size", "fov")
# msgspec's messages omit the values of a Literal, and quote a regular expression.
_EXPECTED_VALUES = {
    "layout": " or ".join(get_args(Layout)),
    "view": " or ".join(get_args(View)),
    "license": "a lowercase license ID, such as cc-by-4.0",
    "splits": "a list of patterns for each split, whose name has only letters, digits and non-leading underscores",
}


@dataclass
class MergedConfig:
    """The values from the configs and the explicit options, with the origin of each."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # by key: a config's name, or the option
    override_notes: list[str] = field(default_factory=list)  # one for each overridden value
    explicit_patterns: list[tuple[str, str]] = field(default_factory=list)  # user-defined (origin, pattern) pairs
    explicit_options: dict[str, Any] = field(default_factory=dict)  # passed as options or keywords
    ignores_stored_settings: bool = False  # set by the shipped config `default`

    @property
    def settings(self) -> Settings:
        return msgspec.convert(self.values, Settings)

    def add_values(self, values: Mapping[str, Any], config: str | None, *, is_user_defined: bool) -> None:
        """Override the current values with those of `config`, or with explicit options if `config` is None."""
        for key, conflicting_key in (("stride", "fps"), ("fps", "stride")):
            if key in values and conflicting_key not in values and conflicting_key in self.values:
                self._record_override(conflicting_key, config or format_option(key))
                del self.values[conflicting_key]
        for key, value in values.items():
            origin = config or format_option(key)
            if key == "exclude":  # exclusions accumulate, so that a later one cannot restore an excluded video
                self.values[key] = [*self.values.get(key, []), *value]
            else:
                if self.values.get(key, value) != value:
                    self._record_override(key, origin)
                self.values[key] = value
            self.origins[key] = origin
            if is_user_defined and key in ("include", "exclude"):
                self.explicit_patterns += [(f"{config}: {key}" if config else origin, pattern) for pattern in value]
            if is_user_defined and key == "splits":
                patterns = [pattern for split in value.values() for pattern in split]
                table_origin = f"{config}: [splits]" if config else origin
                self.explicit_patterns += [(table_origin, strip_frame_range(pattern)) for pattern in patterns]

    def merge_with_stored(self, stored: Mapping[str, Any]) -> Self:
        """Return a copy that uses a dataset's `stored` settings for the keys that have no value."""
        defaults = {} if self.ignores_stored_settings else dict(stored)
        if "fps" in self.values:
            defaults.pop("stride", None)
        if self.values.get("view", defaults.get("view")) != defaults.get("view"):
            for key in (*_PINHOLE_ONLY_KEYS, "evaluate"):  # these refer to the pixels of the stored view
                defaults.pop(key, None)
        merged = replace(self, values=defaults | self.values)
        merged.validate()
        return merged

    def validate(self) -> None:
        """Raise BadSettings if the merged values conflict."""
        settings = self.settings
        for key in _PINHOLE_ONLY_KEYS if settings.view == "fisheye" else ():
            # A config may repeat the default value.
            if key in self.explicit_options or getattr(settings, key) != getattr(DEFAULTS, key):
                option = format_option(key)
                if key not in self.explicit_options:
                    option += f" (set by {self.origins[key]})"
                view = "the fisheye view" if "view" in self.origins else "the existing dataset's fisheye view"
                raise BadSettings(
                    f"{option} does not apply to {view}, which stores the source pixels without resampling.",
                    "Omit it and resize in the loader, or build a pinhole view into another directory.",
                )
        settings.to_dataset_settings()  # validates the size and the stride

    def _record_override(self, key: str, origin: str) -> None:
        self.override_notes.append(f"{origin} overrides the {key} of {self.origins[key]}.")


def merge_configs(configs: Configs, options: Mapping[str, Any], option_name: str = "config") -> MergedConfig:
    """Merge `configs` in order, then `options`. An option that is None or an empty tuple is unset.

    `option_name` is the option that named the configs, for error messages.
    """
    merged = MergedConfig()
    if isinstance(configs, str | os.PathLike):
        configs = [configs]
    for config in configs or ():
        path, is_user_defined = _find_config(config, option_name)
        _logger.debug("Reading config %s", path)
        merged.add_values(_read_config(path), os.fspath(config), is_user_defined=is_user_defined)
        merged.ignores_stored_settings |= not is_user_defined and path.stem == "default"
    converted = {key: _convert_to_builtin(value) for key, value in options.items()}
    explicit = {key: value for key, value in converted.items() if value not in (None, ())}
    merged.explicit_options = _validate_values(explicit, path=None)
    merged.add_values(merged.explicit_options, None, is_user_defined=True)
    merged.validate()
    return merged


def _find_config(config: Config, option_name: str) -> tuple[Path, bool]:
    """Return the config's path, and whether it is user-defined rather than shipped."""
    path = Path(config).expanduser()
    if is_file(path):
        return path, True
    # An installed package has its own copy of the repository's configs/.
    candidates = (_PACKAGE_DIRECTORY / "configs", _PACKAGE_DIRECTORY.parents[1] / "configs")
    directory = next(filter(is_directory, candidates))
    shipped = {file.stem: file for file in sorted(directory.glob("*.toml"))}
    if shipped_path := shipped.get(os.fspath(config).removesuffix(".toml")):
        return shipped_path, False
    option = format_option(option_name, os.fspath(config))
    raise BadSettings(f"{option} is neither a file nor a shipped config: {format_list(shipped)}.")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadSettings(f"{path} is not valid UTF-8 TOML: {error}.", "Correct it and save it as UTF-8.") from error
    values = _validate_values(table, path)
    if values.get("intrinsics"):
        values["intrinsics"] = str(path.parent / os.path.expanduser(values["intrinsics"]))
    return values


def _convert_to_builtin(value: Any) -> Any:
    """Convert paths, NumPy scalars and NumPy arrays to built-in strings, numbers and lists."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        items = [_convert_to_builtin(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value.tolist() if hasattr(value, "tolist") else value


def _validate_values(table: Mapping[str, Any], path: Path | None) -> dict[str, Any]:
    """Return `table` with normalized keys, or raise BadSettings. `path` is None for explicit options."""
    prefix = f"{path}: " if path else ""
    values = {}
    for raw_key, value in table.items():
        key = raw_key.replace("-", "_").replace("licence", "license")
        if key not in Settings.__struct_fields__:
            suggestions = get_close_matches(key, Settings.__struct_fields__, 1) or Settings.__struct_fields__
            raise BadSettings(f"{prefix}unknown setting {raw_key!r}.", f"Did you mean {format_list(suggestions)}?")
        if key in values:
            raise BadSettings(f"{prefix}{raw_key} is set twice, in different spellings.", "Remove one of them.")
        values[key] = [value] if key in ("include", "exclude") and isinstance(value, str) else value
        name = f"{prefix}{raw_key}" if path else format_option(key)
        try:
            msgspec.convert({key: values[key]}, Settings)
        except msgspec.ValidationError as error:
            raise BadSettings(f"{name} cannot be {value!r}: {_describe_expected_value(key, value, error)}.") from error
        if key in ("include", "exclude"):
            validate_tag_patterns(values[key], name)
        elif key == "splits":
            validate_tag_patterns((strip_frame_range(pattern) for split in value.values() for pattern in split), name)
    if "all" in values.get("splits", ()):
        raise BadSettings(f"{prefix}`datasets` reserves the split name 'all'.", "Rename the split.")
    return values


def _describe_expected_value(key: str, value: object, error: msgspec.ValidationError) -> str:
    if key in _EXPECTED_VALUES:
        return f"expected {_EXPECTED_VALUES[key]}"
    if key == "fov" and isinstance(value, str):
        return "expected a number or 'auto'"
    return str(error).removesuffix(f" - at `$.{key}`").replace(" | null", "")
