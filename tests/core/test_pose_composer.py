import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import RigidTransform, Rotation

from c3vd_build.core.pose_composer import compose_relative_pose
from c3vd_build.core.poses import Trajectory

ANGLES = st.floats(-4, 4) | st.sampled_from([0, np.pi])
ROTATION_PAIRS = st.lists(st.tuples(ANGLES, ANGLES, ANGLES), min_size=2, max_size=2)


@given(ROTATION_PAIRS, st.integers(0, 999))
def test_relative_pose_maps_source_points_to_target_camera(rotations, seed):
    translations = np.random.default_rng(seed).uniform(-0.5, 0.5, (2, 3))
    world_from_camera = RigidTransform.from_components(translations, Rotation.from_rotvec(rotations)).as_matrix()
    point = np.array([0.1, -0.2, 0.3, 1])
    in_target, in_source = (np.linalg.solve(pose, point) for pose in world_from_camera)
    transformed = compose_relative_pose(Trajectory.from_matrices(7, world_from_camera), 7, 8) @ in_source
    np.testing.assert_allclose(transformed, in_target, atol=1e-10)
