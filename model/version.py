"""The version of the hashes, in its own module so that the daemon need not import protobuf."""

# This is part of every hash. Raise it when any digest changes; each model is then read again.
HASH_VERSION = 1
