"""Starting, limiting and talking to worker processes, and the tasks that they do."""
