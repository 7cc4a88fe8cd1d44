"""The folder that `ortcache run` puts on PYTHONPATH."""
