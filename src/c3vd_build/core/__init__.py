"""Cameras, resampling, poses and warping. These modules operate on arrays and do no I/O."""
