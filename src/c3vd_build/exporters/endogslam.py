"""Exporter of the layout that EndoGSLAM and Endo-2DTAM read."""

from typing import ClassVar

import cv2
import numpy as np
import yaml

from c3vd_build.core.units import LENGTH_UNITS, LengthUnit
from c3vd_build.exporters.base import Exporter, Frame, FrameEncoders, SceneEncoders

_DEPTH_CODES_PER_MM = 2.55  # EndoGSLAM's depth files are 8-bit, with 255 for 100 mm
_UNCOMPRESSED_TIFF_PARAMS = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE]


class EndogslamExporter(Exporter):
    """Color PNGs, float depth TIFFs, column-major pose matrices and a camera config."""

    record_name = "Endogslam"
    units: ClassVar = {"mm": LENGTH_UNITS["mm"]}
    requires_depth = True

    @staticmethod
    def format_usage_hint(unit: LengthUnit) -> str:
        return (
            "Use a scene's camera.yaml as the data config, instead of the method's c3vd.yaml. In the method's run "
            "config, set desired_image_width and desired_image_height to that file's image_width and image_height."
        )

    def get_frame_encoders(self) -> FrameEncoders:
        return {"color/{}.png": Frame.read_color_png, "depth/{}.tiff": _encode_depth_tiff}

    def get_scene_encoders(self) -> SceneEncoders:
        return {"pose.txt": self._encode_poses, "camera.yaml": self._encode_config}

    def _encode_poses(self) -> bytes:
        column_major_poses = self.scene.compute_world_from_cameras().swapaxes(-1, -2).reshape(-1, 16).tolist()
        return "".join(",".join(map(str, pose)) + "\n" for pose in column_major_poses).encode()

    def _encode_config(self) -> bytes:
        fx, fy, cx, cy = self.scene.get_intrinsics()
        config = {
            "dataset_name": "c3vd",
            "use_dep": True,  # required by Endo-2DTAM
            "camera_params": {
                "image_height": self.scene.camera.height,
                "image_width": self.scene.camera.width,
                "fx": fx,
                "fy": fy,
                "cx": cx,
                "cy": cy,
                "png_depth_scale": _DEPTH_CODES_PER_MM,
                "crop_edge": 0,
            },
        }
        return yaml.safe_dump(config, sort_keys=False).encode()


def _encode_depth_tiff(frame: Frame) -> bytes:
    """Encode depth with 0 for empty pixels. Far pixels are 255 as in EndoGSLAM's files: its metric has no mask."""
    codes = frame.depth_or_far_m * np.float32(1000 * _DEPTH_CODES_PER_MM) * frame.scene.field_mask
    _, tiff = cv2.imencode(".tiff", codes, _UNCOMPRESSED_TIFF_PARAMS)
    return tiff.tobytes()
