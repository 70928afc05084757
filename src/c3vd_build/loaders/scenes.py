"""The scenes of a video. `export` writes them, and `evaluate` counts held-out positions in them."""

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.core.triplet_sampler import split_into_segments
from c3vd_build.loaders.reader import VideoSubset


def list_scene_frames(subset: VideoSubset) -> dict[str, list[int]]:
    """Return the frames of each scene, by its name. A frame needs a pose and depth, unless no frame has them.

    Readers pair images with depth by order or by timestamp, so a frame without depth would shift the others. No export
    option may change the result, since a system's outputs do not record those options.
    """
    video = subset.video
    frames = list(filter(video.has_pose, subset.frames)) or subset.frames
    frames = [frame for frame in frames if video.has_image(DEPTH, frame)] or frames
    # Frame ranges share one world frame, so only discontinuities split a video.
    segments = split_into_segments(frames, video.entry.jumps)
    return {
        f"{video.name}_from_{segment[0]}" if index else video.name: segment for index, segment in enumerate(segments)
    }
