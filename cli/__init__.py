"""The `ortcache` command. ``main.py`` is the entry point, and ``app.py`` lists the commands."""
