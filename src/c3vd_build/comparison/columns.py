"""How each metric is printed in a comparison: its precision, its header in a paper, and the default columns."""

from typing import NamedTuple


class Column(NamedTuple):
    latex_header: str
    decimal_count: int
    is_default: bool = False  # whether a LaTeX table has this column if no metric is selected


DEFAULT_DECIMAL_COUNT = 4  # for a metric that another release wrote
COLUMNS = {
    "abs_rel": Column("Abs Rel", 3, is_default=True),
    "sq_rel_mm": Column("Sq Rel (mm)", 3, is_default=True),
    "rmse_mm": Column("RMSE (mm)", 2, is_default=True),
    "rmse_log": Column("RMSE log", 3, is_default=True),
    "mae_mm": Column("MAE (mm)", 2),
    "log10": Column(r"$\log_{10}$", 3),
    "silog": Column("SILog", 2),
    "delta1": Column(r"$\delta < 1.25$", 3, is_default=True),
    "delta2": Column(r"$\delta < 1.25^2$", 3),
    "delta3": Column(r"$\delta < 1.25^3$", 3),
    "abs_rel_near": Column("Abs Rel, near", 3),
    "abs_rel_mid": Column("Abs Rel, mid", 3),
    "abs_rel_far": Column("Abs Rel, far", 3),
    "boundary_f1": Column("Boundary F1", 3),
    "temporal": Column("TAE", 4),
    "ate_all_mm": Column("ATE, all (mm)", 2, is_default=True),
    "ate_mm": Column("ATE (mm)", 2, is_default=True),
    "ate_rigid_mm": Column("ATE, rigid (mm)", 2),
    "rotation_degrees": Column(r"Rotation ($^\circ$)", 2),
    "rpe_mm": Column("RPE (mm)", 3, is_default=True),
    "rpe_degrees": Column(r"RPE ($^\circ$)", 3, is_default=True),
    "snippet_ate_mm": Column("Snippet ATE (mm)", 3),
    "tracked": Column("Tracked", 3, is_default=True),
    "accuracy_mm": Column("Accuracy (mm)", 2, is_default=True),
    "completeness_mm": Column("Completeness (mm)", 2, is_default=True),
    "chamfer_mm": Column("Chamfer (mm)", 2, is_default=True),
    "f_1mm": Column("F@1 mm", 3, is_default=True),
    "f_2mm": Column("F@2 mm", 3),
    "psnr": Column("PSNR (dB)", 2, is_default=True),
    "ssim": Column("SSIM", 3, is_default=True),
    "ms_ssim": Column("MS-SSIM", 3, is_default=True),
}
TABLE_TITLES = {
    "depth.none": "Metric depth, without alignment",
    "depth.median": "Depth, with median scaling per frame",
    "depth.video-median": "Depth, with median scaling per video",
    "depth.scale-shift": "Depth, with a scale and shift per frame",
    "depth.video-scale-shift": "Depth, with a scale and shift per video",
    "pose": "Camera trajectories",
    "surface": "Surface reconstruction",
    "image": "Rendered views",
}
