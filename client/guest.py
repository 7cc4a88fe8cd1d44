"""A marker: `ortcache run` uses an app's own client only if it has a file of this name.

Release 0.1.0's client lacks it. Release 0.2.0's `run` looks for it too, so it keeps its name.
"""
