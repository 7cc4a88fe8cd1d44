"""Apart from the rest, since the daemon needs it and must not import protobuf."""

# Goes into every hash. Raise it when any digest changes; each model is then read again.
HASH_VERSION = 1
