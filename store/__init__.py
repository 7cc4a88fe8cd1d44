"""What is kept on disk: the index, the artifacts, and the shared cache."""
