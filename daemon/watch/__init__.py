"""The watched folders. They only tell the engine that a path is worth a look."""
