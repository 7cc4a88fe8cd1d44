"""Estimates the disk space and memory that a build needs, from the size of its model.

The daemon uses these figures to decide whether a build may start, before any worker has opened the
model. ``size`` is always the result of ``source_bytes``, and ``room`` is the free space that may be
used.
"""

from ortcache._common.signature import SIZE
from ortcache.store.records import Model

# ``model/splitting.py`` would drop the prepacked weights of a larger model, so ORT is not asked to
# save them.
MAX_PACKED_MODEL_BYTES = 512 << 20
# The most extra space that splitting the data file needs.
_SPLIT_BYTES = 32 << 20
# Space for the manifest, the next write to the index, and similar small files.
_SMALL_FILES_BYTES = 1 << 20
_WORKER_BYTES = 150 << 20


def source_bytes(model: Model) -> int:
    """Return the total size of the model and its data files."""
    return sum(seen[SIZE] for _, seen in model.files if seen)


def likely_artifact(size: int) -> int:
    return size if size > MAX_PACKED_MODEL_BYTES else size * 4 // 3


def least_disk(size: int) -> int:
    """Return the space for the copy of the source and an artifact of about the same size."""
    return 2 * size + size // 50 + _working_space(size)


def peak_disk(size: int) -> int:
    """Return the space that is needed if a prepacked form of every weight is saved too."""
    return least_disk(size) + (size if size <= MAX_PACKED_MODEL_BYTES else 0)


def may_pack(size: int, *, room: int, cap: int, setting: str) -> bool:
    """Whether to save prepacked weights. They need space on the disk and under the store's cap."""
    if setting == "never" or (setting == "auto" and size > MAX_PACKED_MODEL_BYTES):
        return False
    return size <= cap // 2 and room >= least_disk(size) + size


def output_limit(size: int, room: int) -> int:
    """Return how many bytes ORT may write, given the room left after copying the source."""
    return max(1, room - _working_space(size))


def cap_limit(size: int, cap: int) -> int:
    """Return how many bytes ORT may write before the artifact can no longer fit under the cap.

    ORT saves a weight once for each branch that reads it, and those copies are merged afterwards.
    """
    return cap + 2 * size


def peak_memory(size: int) -> int:
    """ORT holds the parsed file, its tensors and their packed forms, but maps large files."""
    return min(size * 7 // 2, 2 * size + MAX_PACKED_MODEL_BYTES) + _WORKER_BYTES


def _working_space(size: int) -> int:
    return min(size, _SPLIT_BYTES) + _SMALL_FILES_BYTES
