"""Worker processes, and the jobs that run in them.

The daemon never parses a model or loads onnxruntime itself, so that a crash, a hang or a held GIL
cannot delay a lookup. ``process`` and ``tasks`` run in the daemon and control the workers.
``files`` and ``session`` are the two worker programs, and the other modules are their parts.
"""
