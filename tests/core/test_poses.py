import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import polar
from scipy.spatial.transform import Rotation

from c3vd_build.core.poses import Trajectory


def create_poses(rotation_vectors, rng):
    matrices = np.tile(np.eye(4), (len(rotation_vectors), 1, 1))
    matrices[:, :3, :3] = Rotation.from_rotvec(rotation_vectors).as_matrix()
    matrices[:, :3, 3] = rng.uniform(-0.5, 0.5, (len(matrices), 3))
    return matrices


ANGLES = st.floats(-4, 4) | st.sampled_from([0, np.pi])
ROTATION_PAIRS = st.lists(st.tuples(ANGLES, ANGLES, ANGLES), min_size=2, max_size=2)


@given(ROTATION_PAIRS, st.integers(0, 999))
def test_from_matrices_uses_nearest_rotation_and_keeps_translation(rotations, seed):
    rng = np.random.default_rng(seed)
    noisy_poses = create_poses(rotations, rng)
    noisy_poses[:, :3, :3] += rng.uniform(-0.001, 0.001, (2, 3, 3))
    rigid_poses = Trajectory.from_matrices(0, noisy_poses).get_world_from_camera([0, 1])
    np.testing.assert_allclose(rigid_poses[:, :3, :3], [polar(pose[:3, :3])[0] for pose in noisy_poses], atol=1e-10)
    np.testing.assert_allclose(rigid_poses[:, :, 3], noisy_poses[:, :, 3], atol=1e-11)
