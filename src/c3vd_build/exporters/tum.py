"""Exporter of a TUM RGB-D sequence."""

from typing import ClassVar

from c3vd_build.core.poses import Trajectory
from c3vd_build.core.units import LENGTH_UNITS, LengthUnit
from c3vd_build.errors import format_option
from c3vd_build.exporters.base import Exporter, FrameEncoders, SceneEncoders, format_stem
from c3vd_build.storage.trajectory import format_timestamp, format_trajectory


class TumExporter(Exporter):
    """Color and depth PNGs with timestamped lists, a ground-truth trajectory and the intrinsics."""

    record_name = "Tum"
    units: ClassVar = LENGTH_UNITS

    @staticmethod
    def format_usage_hint(unit: LengthUnit) -> str:
        hint = f"Set your reader's depth scale to {unit.depth_codes_per_unit:g}, not 5000."
        if unit is LENGTH_UNITS["m"]:
            option = format_option("unit", "cm")
            return f"{hint} For MonoGS and SplaTAM, which cull everything nearer than 0.2 units, pass {option}."
        return hint

    def get_frame_encoders(self) -> FrameEncoders:
        return self.get_png_copy_encoders("rgb", "depth")

    def get_scene_encoders(self) -> SceneEncoders:
        encoders: SceneEncoders = {
            "rgb.txt": lambda: self._encode_image_list("rgb"),
            "groundtruth.txt": self._encode_trajectory,
            "camera.txt": self._encode_camera,
        }
        if self.scene.has_depth:
            encoders["depth.txt"] = lambda: self._encode_image_list("depth")
            encoders["associations.txt"] = self._encode_associations
        return encoders

    def _encode_image_list(self, directory: str) -> bytes:
        # Common readers skip exactly three header lines.
        header = f"# {directory} images\n# {self.scene.name}\n# timestamp filename\n"
        lines = [f"{self._format_entry(directory, frame_index)}\n" for frame_index in self.scene.frames]
        return (header + "".join(lines)).encode()

    def _encode_associations(self) -> bytes:
        lines = [
            f"{self._format_entry('rgb', frame_index)} {self._format_entry('depth', frame_index)}\n"
            for frame_index in self.scene.frames
        ]
        return "".join(lines).encode()

    def _format_entry(self, directory: str, frame_index: int) -> str:
        timestamp = format_timestamp(frame_index, self.scene.video.settings.source_fps)
        return f"{timestamp} {directory}/{format_stem(frame_index)}.png"

    def _encode_trajectory(self) -> bytes:
        scene = self.scene
        values = scene.trajectory.values.copy()
        values[:, :3] /= scene.unit.metres
        scaled_trajectory = Trajectory(scene.trajectory.first_frame, values)
        return format_trajectory(scaled_trajectory, scene.frames, scene.video.settings.source_fps, scene.unit.name)

    def _encode_camera(self) -> bytes:
        scene = self.scene
        parameters = " ".join(map(str, [scene.camera.width, scene.camera.height, *scene.get_intrinsics()]))
        header = f"# width height fx fy cx cy depth_values_per_{scene.unit.name.removesuffix('s')}"
        return f"{header}\n{parameters} {scene.unit.depth_codes_per_unit:g}\n".encode()
