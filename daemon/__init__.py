"""The socket server, the watcher, the scheduler and the life cycle."""
