"""A synthetic colon, for the demo and as exact ground truth in tests."""

DEFAULT_FRAME_COUNT = 8  # per video
