import numpy as np
from scipy.optimize import nnls

from c3vd_build.core.triangles import compute_nearest_distances


def compute_reference_distance(point, vertices):
    """Return the distance to the nearest convex combination of `vertices`."""
    weights, _ = nnls(np.vstack([(vertices - point).T, np.ones(3)]), [0, 0, 0, 1])
    return np.linalg.norm(weights @ vertices / weights.sum() - point)


def test_nearest_distances_match_reference_including_degenerate_triangles():
    rng = np.random.default_rng(0)
    triangles = rng.normal(size=(80, 1, 3)) + rng.normal(size=(80, 3, 3)) * rng.lognormal(-2, 1.5, (80, 1, 1))
    triangles[:10, 1] = triangles[:10, 0]  # zero area
    triangles[:5, 2] = triangles[:5, 0]
    points = rng.normal(size=(40, 3)) * 1.5
    expected = [min(compute_reference_distance(point, vertices) for vertices in triangles) for point in points]
    np.testing.assert_allclose(compute_nearest_distances(points, triangles), expected, atol=1e-9)
