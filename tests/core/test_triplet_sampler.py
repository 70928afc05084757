from hypothesis import given
from hypothesis import strategies as st

from c3vd_build.core.triplet_sampler import find_valid_strides, sample_triplets

FRAME_SETS = st.sets(st.integers(0, 30), min_size=1)


@given(FRAME_SETS, st.integers(1, 6), st.integers(1, 6))
def test_centers_are_spaced_by_step_from_first_complete_triplet(frames, stride, step):
    valid_centers = [center for center in range(31) if {center - stride, center, center + stride} <= frames]
    expected = (
        [center for center in range(valid_centers[0], 31, step) if center in valid_centers] if valid_centers else []
    )
    assert sample_triplets(frames, stride, step) == [(center - stride, center, center + stride) for center in expected]


@given(FRAME_SETS)
def test_valid_strides_yield_at_least_one_triplet(frames):
    expected = {
        second - first for first in frames for second in frames if second > first and 2 * second - first in frames
    }
    assert find_valid_strides(frames, frames) == expected
