"""Exporter of nerfstudio's transforms.json layout."""

from typing import ClassVar

from c3vd_build.core.units import METERS_PER_CODE, LengthUnit
from c3vd_build.exporters.base import (
    MASK_FILE,
    SPLATTING_HELD_OUT,
    Exporter,
    FrameEncoders,
    SceneEncoders,
    encode_json,
    format_stem,
)

_DEPTH_CODES_PER_UNIT = 1000  # nerfstudio assumes this scale, regardless of transforms.json
_OPENGL_AXIS_SIGNS = [1, -1, -1, 1]  # nerfstudio's cameras have y up and z backward


class NerfstudioExporter(Exporter):
    """A nerfstudio scene, in the unit for which the stored depth PNGs have nerfstudio's default scale."""

    record_name = "Nerfstudio"
    units: ClassVar = {"native": LengthUnit("units of 1.526 mm", _DEPTH_CODES_PER_UNIT * METERS_PER_CODE)}

    @staticmethod
    def format_usage_hint(unit: LengthUnit) -> str:
        return "In that unit, nerfstudio's default depth scale is correct."

    def get_frame_encoders(self) -> FrameEncoders:
        return self.get_png_copy_encoders("images", "depth")

    def get_scene_encoders(self) -> SceneEncoders:
        return {"transforms.json": self._encode_transforms}

    def _encode_transforms(self) -> bytes:
        scene = self.scene
        entries = []
        for frame_index, world_from_camera in zip(scene.frames, scene.compute_world_from_cameras(), strict=True):
            stem = format_stem(frame_index)
            world_from_opengl_camera = world_from_camera * _OPENGL_AXIS_SIGNS
            entry = {"file_path": f"images/{stem}.png", "transform_matrix": world_from_opengl_camera.tolist()}
            if scene.has_depth:
                entry["depth_file_path"] = f"depth/{stem}.png"
            if scene.mask_png:
                entry["mask_path"] = MASK_FILE
            entries.append(entry)

        # Without these lists, nerfstudio would evaluate on frames that the initial points come from.
        image_paths = [entry["file_path"] for entry in entries]
        held_out_paths = image_paths[SPLATTING_HELD_OUT]

        fx, fy, cx, cy = scene.get_intrinsics(first_pixel_center=0.5)
        transforms = {
            "camera_model": "OPENCV",
            "w": scene.camera.width,
            "h": scene.camera.height,
            "fl_x": fx,
            "fl_y": fy,
            "cx": cx,
            "cy": cy,
            "depth_unit_scale_factor": 1 / _DEPTH_CODES_PER_UNIT,
            "metres_per_unit": scene.unit.metres,
            "ply_file_path": scene.point_cloud_file,
            "train_filenames": [path for path in image_paths if path not in held_out_paths],
            "val_filenames": held_out_paths,
            "test_filenames": held_out_paths,
            "frames": entries,
        }
        return encode_json(transforms)
