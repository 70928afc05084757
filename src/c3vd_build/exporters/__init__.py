"""Export of a built dataset's videos as scenes for SLAM, NeRF and Gaussian splatting.

`export.export` is the entry point. It selects the scenes (`selection`). `writer` asks the format's exporter for their
files, adds the mask, the point cloud and the mesh (`point_cloud`), and commits each directory (`directory`).

To add a format:

1. In a new module, subclass `base.Exporter`. `tum.TumExporter` is a short example.
2. Set `record_name` and `units`. Implement `get_frame_encoders`, `get_scene_encoders` and `format_usage_hint`.
3. Add the class to `FORMATS`, from which the CLI, the benchmark and the tests of every format take their list.
4. Describe the format in the docstring of `export.export` and in docs/export.md.
"""

# Format name -> "module:class". The values are strings so that `--help` lists the formats without importing them.
FORMATS = {
    "colmap": "colmap:ColmapExporter",
    "3dgs": "colmap:GaussianSplattingExporter",
    "nerfstudio": "nerfstudio:NerfstudioExporter",
    "tum": "tum:TumExporter",
    "endogslam": "endogslam:EndogslamExporter",
}
