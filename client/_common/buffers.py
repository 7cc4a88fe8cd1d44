"""Buffers for reading large files."""

# malloc starts a large block 16 bytes into a page. On some AMD CPUs, the kernel copies a file's
# pages five times more slowly to an address that is 1 to 31 bytes into a page.
_SKIPPED_BYTES = 64


def read_buffer(size: int) -> memoryview:
    return memoryview(bytearray(_SKIPPED_BYTES + size))[_SKIPPED_BYTES:]
