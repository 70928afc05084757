"""The output directories of known systems: which of their files are predictions, and how those are encoded."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath

from c3vd_build.config.options import PoseConvention
from c3vd_build.errors import format_option
from c3vd_build.evaluation.held_out import HeldOut


class Numbering(Enum):
    """What the number in the name of a held-out frame's file is. The values are used in messages."""

    FRAME = "by frame index"
    POSITION = "by position"
    ORDER = "in order"


@dataclass(frozen=True)
class Layout:
    """One system's output directory. The patterns apply to POSIX paths relative to <sequence>/."""

    system: str
    marker_patterns: tuple[str, ...]  # each must match a file
    prediction_pattern: str  # all other files are inputs, ground truth, plots or the model
    held_out: HeldOut  # the system's default
    numberings: tuple[Numbering, ...]
    missing_hint: str  # for a directory without predictions
    size_hint: str  # for renders of another size
    requires_depth: bool = False  # whether `export` skips videos without depth for it
    depth_unit_mm: float | None = None  # of 16-bit depth
    trajectory_name: str | None = None
    pose_convention: PoseConvention | None = None
    pose_unit_mm: float | None = None

    def format_held_out_hint(self) -> str:
        return f"To score the outputs of {self.system}, pass {format_option('held_out', str(self.held_out))}."

    def select_predictions(self, names: Collection[str], pattern: str | None) -> list[str]:
        """Return the names of the predictions. Of several iterations, keep the last one that `pattern` selects."""
        iterations = {}
        for name in names:
            if match := re.fullmatch(self.prediction_pattern, name):
                iterations[name] = int(match.groupdict().get("iteration", 0))
        selected_names = match_file_names(pattern or "", iterations) or iterations
        last_iteration = max((iterations[name] for name in selected_names), default=0)
        return [name for name, iteration in iterations.items() if iteration == last_iteration]


_ENDOGSLAM_IMAGE = r"(color/color_[0-9]+\.png|depth/depth_[0-9]+\.tiff)"
_ENDOGSLAM_TRAJECTORY = r"(.*/)?(est|gt_train)_w2c\.txt"
_ENDOGSLAM = Layout(
    system="EndoGSLAM",
    marker_patterns=(rf"(.*/)?eval/{_ENDOGSLAM_IMAGE}",),
    prediction_pattern=r"(.*/)?(est_w2c\.txt|color/color_[0-9]+\.\w+|depth/depth_[0-9]+\.\w+)",
    held_out=HeldOut(7, 8),
    numberings=(Numbering.POSITION,),
    missing_hint="It writes eval/color/, eval/depth/ and eval/est_w2c.txt at the end of a run.",
    size_hint="Set desired_image_width and desired_image_height in EndoGSLAM's config to that size.",
    requires_depth=True,
    depth_unit_mm=1 / 655.35,
    trajectory_name="est_w2c.txt",
    pose_convention="world2cam",
    pose_unit_mm=1,
)
_LAYOUTS = (
    _ENDOGSLAM,
    # The content of eval/, without that directory.
    replace(_ENDOGSLAM, marker_patterns=(_ENDOGSLAM_TRAJECTORY, rf"(.*/)?{_ENDOGSLAM_IMAGE}")),
    # Its trajectory alone, or beside images that were saved in another way.
    replace(
        _ENDOGSLAM,
        marker_patterns=(_ENDOGSLAM_TRAJECTORY,),
        prediction_pattern=r"(?!(.*/)?(plots/|params[0-9]*\.npz|means3D\.ply)).*",
        numberings=tuple(Numbering),
        depth_unit_mm=None,
    ),
    Layout(
        system="3D Gaussian splatting",
        marker_patterns=(r"(.*/)?(test|train)/ours_[0-9]+/.*",),
        prediction_pattern=r"(.*/)?test/ours_(?P<iteration>[0-9]+)/.*",
        held_out=HeldOut(0, 8),
        numberings=(Numbering.ORDER,),
        missing_hint="Run train.py with --eval, and then render.py. The renders in train/ are not of held-out frames.",
        size_hint="Run train.py with `--resolution 1`.",
    ),
)


def match_file_names(pattern: str, names: Iterable[str]) -> set[str]:
    """Return the names that match `pattern` relative to <sequence>/, or else those that match in a subdirectory."""
    parts = PurePath(pattern.removeprefix("**/")).parts
    if not parts:
        return set()
    matches = {name for name in names if PurePath(name).match("/".join(parts))}
    anchored_matches = {name for name in matches if len(PurePath(name).parts) == len(parts)}
    return anchored_matches or matches


def detect_layout(names: Collection[str]) -> Layout | None:
    """Return the layout of a directory whose files have the relative paths `names`, if it is a known one."""
    for layout in _LAYOUTS:
        if all(any(re.fullmatch(pattern, name) for name in names) for pattern in layout.marker_patterns):
            return layout
    return None
