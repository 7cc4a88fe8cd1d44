"""Makes the loads that a build measures seem to take given times, whatever the machine's speed."""

CLOCKS = """import json, sys, time

class Input:
    def readline(self):
        line = sys.__stdin__.readline()
        job = json.loads(line or "{}")
        time.time, time.process_time = REAL
        if job.get("measure"):
            name = "source" if job["options"]["config_entries"] else "plain"
            if job["options"]["session_options"]["graph_optimization_level"] == 0:
                name = "artifact"
            time.time, time.process_time = (iter([0, SECONDS[name]]).__next__ for _ in REAL)
        return line

REAL = time.time, time.process_time
if sys.orig_argv[-1].endswith("session.py"):
    sys.stdin = Input()
"""


def fake(parent, **seconds):
    """Return a folder for PYTHONPATH. ``seconds`` has "plain", "source" and "artifact"."""
    (folder := parent / "costs").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(f"SECONDS = {seconds}\n{CLOCKS}")
    return folder
