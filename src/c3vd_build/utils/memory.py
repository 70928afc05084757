"""Reuse of the memory of freed images."""

from functools import cache

import numpy as np

_LARGE_ARRAY_BYTES = 31 << 20  # glibc ignores blocks of more than 32 MiB


@cache
def warm_up_allocator() -> None:
    """Allocate and free one large array, without touching its pages.

    glibc returns freed memory to the kernel once it exceeds twice the largest block freed so far. In a process that
    has only handled 1 MB images, every frame then pays for new pages, which takes a third of its time.
    """
    np.empty(_LARGE_ARRAY_BYTES, np.uint8)
