"""Build, verify, load and evaluate datasets of C3VD colonoscopy frames."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from c3vd_build.comparison.compare import Comparison, compare
    from c3vd_build.core.warping import Warped, warp
    from c3vd_build.errors import BadInput, BadSettings, C3VDError
    from c3vd_build.evaluation.evaluate import evaluate
    from c3vd_build.evaluation.result import Result
    from c3vd_build.evaluation.scorer import Scorer
    from c3vd_build.exporters.export import Exported, export
    from c3vd_build.hub.push import PushReport, push
    from c3vd_build.loaders.clips import ClipDataset
    from c3vd_build.loaders.frames import FrameDataset
    from c3vd_build.loaders.items import ClipItem, FrameItem, RowItem, TripletItem, decode_row
    from c3vd_build.loaders.transforms import augment, flip
    from c3vd_build.loaders.triplets import TripletDataset
    from c3vd_build.pipeline.build import BuildFailed, Report, build
    from c3vd_build.storage.mesh import Mesh
    from c3vd_build.verification.verify import Verification, verify
else:
    # Names are imported on first use, so that `--help` and each worker load only the modules that they need.
    # Type checkers skip this branch, so they still report an unknown name.
    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)


_NAMES_BY_MODULE = {
    "comparison.compare": ("Comparison", "compare"),
    "core.warping": ("Warped", "warp"),
    "errors": ("BadInput", "BadSettings", "C3VDError"),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.result": ("Result",),
    "evaluation.scorer": ("Scorer",),
    "exporters.export": ("Exported", "export"),
    "hub.push": ("PushReport", "push"),
    "loaders.clips": ("ClipDataset",),
    "loaders.frames": ("FrameDataset",),
    "loaders.items": ("ClipItem", "FrameItem", "RowItem", "TripletItem", "decode_row"),
    "loaders.transforms": ("augment", "flip"),
    "loaders.triplets": ("TripletDataset",),
    "pipeline.build": ("BuildFailed", "Report", "build"),
    "storage.mesh": ("Mesh",),
    "verification.verify": ("Verification", "verify"),
}

__all__ = [
    "BadInput", "BadSettings", "BuildFailed", "C3VDError", "ClipDataset", "ClipItem", "Comparison", "Exported",
    "FrameDataset", "FrameItem", "Mesh", "PushReport", "Report", "Result", "RowItem", "Scorer", "TripletDataset",
    "TripletItem", "Verification", "Warped", "augment", "build", "compare", "decode_row", "evaluate", "export", "flip",
    "push", "verify", "warp",
]  # fmt: skip
