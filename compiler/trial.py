"""The trial run: an artifact must give the same results as its source, on generated inputs.

ORT loads some artifacts that it then crashes on, so a successful load proves little. The reference
results come from the session that built the artifact, so nothing is compiled twice. This module
chooses the cases and their time limits, and ``workers/trial.py`` runs them.

A case is the size of the free dimensions, the value of boolean inputs, and how the other inputs are
filled.
"""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ortcache._common.protocol import one_line
from ortcache.compiler.kinds import Kind
from ortcache.compiler.sessions import Sessions
from ortcache.workers.process import Worker, WorkerError

# The source gets this long for the required cases: at least REQUIRED_CASES, and one with each value
# of the boolean inputs.
REQUIRED_SECONDS = 20.0
REQUIRED_CASES = 2
# Further cases start only within this time from the start of the trial.
EXTRA_SECONDS = 1.0
# Free dimensions of this size are tried only on models that accept no smaller ones.
LAST_RESORT_SIZE = 32
# A run that outlasts its time limit gets this much longer before its worker is killed.
KILL_SECONDS = 2.0
# The artifact may be this many times slower than the source, as on a busy machine.
MAX_SLOWDOWN = 20


@dataclass
class Trial:
    sessions: Sessions
    kind: Kind
    # Whether the model draws random numbers.
    random: bool
    # The source's results, for each case that it could run.
    observed: list[dict[str, Any]] = field(default_factory=list)
    # The error of the first case that did not run.
    problem: str = ""
    # The total time of the runs.
    seconds: float = 0.0

    def observe(self, worker: Worker, cases: list[Any], source: str) -> None:
        """Run the cases on the worker's session of ``source``, and record the results."""
        started = time.monotonic()
        with ExitStack() as replacements:
            for case in cases:
                seconds = self._time_limit(case) - (time.monotonic() - started)
                if seconds <= 0:
                    continue
                if worker.awaits_reply:
                    # A new worker would have to load the source again, which must not be a compile.
                    if self.kind.compiles:
                        return
                    worker.close()
                    worker = replacements.enter_context(self.sessions.worker())
                    self.sessions.open(worker, source, self.sessions.plan.source_options())
                try:
                    self._observe(worker, case, seconds)
                except WorkerError as error:
                    # The generated inputs can cause a crash or a timeout, so those only skip the
                    # case. A killed worker restarts the build, unless that would lose a compile.
                    saves_compile = error.kind == "killed" and self.kind.compiles
                    if error.kind not in ("crashed", "timeout") and not saves_compile:
                        raise
                    self.problem = self.problem or str(error)

    def compare(self, worker: Worker) -> None:
        """Raise unless the worker's session gives the results that the source gave."""
        for result in self.observed:
            seconds = max(REQUIRED_SECONDS, MAX_SLOWDOWN * result["seconds"])
            job = {**result, "rounding": self.kind.tolerance()}
            try:
                difference = self._run(worker, "compare", job, seconds)
            except WorkerError as error:
                raise error.within("the artifact failed its trial run") from error
            if difference:
                raise WorkerError(f"the artifact failed its trial run: {difference}", "unsound")

    def find_undefined(self, worker: Worker, source: str) -> bool:
        """Mark the results that another plain session changes. Return whether there are any.

        Afterwards the worker has that session.
        """
        options = self.sessions.plan.source_options()
        # The arena would hand out the same buffers, with the same leftovers, in each run.
        options["session_options"]["enable_cpu_mem_arena"] = False
        self.sessions.open(worker, source, options)
        for result in self.observed:
            seconds = max(REQUIRED_SECONDS, MAX_SLOWDOWN * result["seconds"])
            result["results"] = self._run(worker, "find_undefined", result, seconds)
        return any(
            "undefined" in one for result in self.observed for one in result["results"] or ()
        )

    def compared_inputs(self) -> int:
        """The number of cases with at least one value that an artifact could get wrong."""
        return sum(any(map(_is_comparable, result["results"] or ())) for result in self.observed)

    def run_without_reference(self, worker: Worker, cases: list[Any]) -> None:
        """Raise if the artifact crashes, when the source has not been run."""
        deadline = time.monotonic() + REQUIRED_SECONDS
        for case in cases:
            if self.observed or time.monotonic() > deadline:
                return
            try:
                self._observe(worker, case, deadline - time.monotonic())
            except WorkerError as error:
                if error.kind != "timeout":
                    raise error.within("the artifact failed its trial run") from error

    def _time_limit(self, case: list[Any]) -> float:
        """Return by when this case must end, in seconds from the start of the trial."""
        size, flag, fill = case
        observed_flags = [result["case"][1] for result in self.observed]
        if flag not in observed_flags:
            return REQUIRED_SECONDS
        if size >= LAST_RESORT_SIZE:
            return 0.0
        # Zeros turn off the noise of a generative model, whose other results cannot be compared.
        if len(self.observed) < REQUIRED_CASES or (fill == "zeros" and not self.compared_inputs()):
            return REQUIRED_SECONDS
        return EXTRA_SECONDS

    def _observe(self, worker: Worker, case: list[Any], seconds: float) -> None:
        limit_memory = not self.kind.main_provider.description.accelerated
        result = self._run(worker, "observe", {"case": case, "limit_memory": limit_memory}, seconds)
        if "problem" in result:
            self.problem = self.problem or one_line(result["problem"], 300)
        else:
            self.observed.append({**result, "case": case})

    def _run(self, worker: Worker, task: str, job: dict[str, Any], seconds: float) -> Any:
        job = {**job, "task": task, "seconds": seconds, "random": self.random}
        started = time.monotonic()
        try:
            # The worker may start to repeat a run just before the limit, and the repeat gets the
            # same time again.
            return self.sessions.workers.run(worker, job, 2 * seconds + KILL_SECONDS)
        finally:
            self.seconds += time.monotonic() - started


def _is_comparable(result: dict[str, Any]) -> bool:
    """False for an output that is empty, random or undefined throughout."""
    if 0 in result["shape"] or math.isinf(result.get("spread", 0)):
        return False
    # Strings have a digest and no sample.
    return "spread" not in result or len(result.get("undefined", ())) < len(result["sample"])
