"""The rows of the index, and the types of the names that are stored in them.

A row's first field is its key, and its fields are its table's columns. Their names are part of the
stored format, so some are older than the terms that the code uses now.
"""

import functools
import os
from sys import intern
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from ortcache._common.messages import MissKind, State
from ortcache._common.signature import SIZE, Seen, Signature
from ortcache.model.version import HASH_VERSION

# An artifact that has passed its checks holds one of these files, with a sentence on its trial.
# One that release 0.1.0 stored has neither.
TRIED, UNTRIED = "tried.txt", "untried.txt"
# An artifact with this file is a provider's cache folder, which the provider may add to as it runs.
GROWS_AT_RUN_TIME = "fills.txt"
# The subfolder that belongs to the provider, in a lent folder or an artifact of the kind "folder".
EP_CACHE = "cache"
# A file whose name is its checksum followed by this can be shared between artifacts.
TENSOR = ".tensor"
# The load time that a lent folder is assumed to save. Its compile happens in a run, unmeasured.
ASSUMED_LOAN_SECONDS = 60.0
# The holder of a claim in the shared cache rewrites it this often.
CLAIM_RENEWAL_SECONDS = 5.0
# The member of an entry in the shared cache that has its signatures, by public key.
SIGNATURES = "signatures"


class FolderName(NamedTuple):
    """The name of an artifact's folder: ``<key>-<random>``, or ``<key>-t<random>`` if it is pooled.

    It is unique to one build, so that no loader can mix the files of two. The index can be rebuilt
    from the folders, which is why the name carries the meaning and no column does.
    """

    key: str
    # Whether its graphs and tensors are in the pool of shared tensors, and not in the folder.
    is_pooled: bool
    random: str

    @classmethod
    def new(cls, key: str, *, is_pooled: bool = False) -> "FolderName":
        return cls(key, is_pooled, os.urandom(4).hex())

    @staticmethod
    @functools.lru_cache(maxsize=256)  # every hit parses its artifact's
    def parse(name: str) -> "FolderName":
        key, _, end = name.rpartition("-")
        return FolderName(key, end.startswith("t"), end.removeprefix("t"))

    def __str__(self) -> str:
        return f"{self.key}-t{self.random}" if self.is_pooled else f"{self.key}-{self.random}"


class LoanKey(NamedTuple):
    """The key of a lent folder, ``<artifact key>+<number>``, as clients send it back."""

    artifact_key: str
    number: int

    @classmethod
    def parse(cls, key: str) -> "LoanKey | None":
        """None for the key of an ordinary artifact."""
        artifact_key, _, number = key.partition("+")
        return cls(artifact_key, int(number)) if number.isdecimal() else None

    def __str__(self) -> str:
        return f"{self.artifact_key}+{self.number}"


# Only mypy restricts it. A stored row must load whichever release has written it.
if TYPE_CHECKING:
    StoredMissKind = MissKind
else:
    StoredMissKind = str


class Cause(NamedTuple):
    """Why there is no artifact: a word for the counters, and a sentence."""

    kind: StoredMissKind
    text: str


class Model(Struct, frozen=True, gc=False):
    """What a file held when it and its data files had these signatures."""

    path: str
    # The model file first, and then its data files.
    files: tuple[Seen, ...]
    # False if the content could have changed since without changing a signature.
    trusted: bool
    structure: str = ""
    weights: str = ""
    metadata: str = ""
    layout: str = ""
    traits: tuple[str, ...] = ()
    # Why it has no hashes.
    problem: str | None = None
    version: int = HASH_VERSION

    def __post_init__(self) -> None:
        # The daemon holds every row in memory, so equal strings are stored once.
        force_setattr(self, "path", intern(self.path))
        force_setattr(self, "files", tuple([(intern(path), seen) for path, seen in self.files]))

    @classmethod
    def unread(cls, path: str, *, files: tuple[Seen, ...], problem: str) -> "Model":
        """The row of a file that must be hashed again, through no fault of its own."""
        return cls(path, files, trusted=False, traits=("unfinished",), problem=problem)

    @property
    def content(self) -> tuple[str, str]:
        return self.structure, self.weights

    @property
    def size(self) -> int | None:
        """Of the model file alone, or None if it was missing."""
        seen = self.files[0][1] if self.files else None
        return seen[SIZE] if seen else None

    @property
    def is_being_written(self) -> bool:
        return "writing" in self.traits

    @property
    def is_unfinished(self) -> bool:
        """Whether its problem is expected to pass, as when more of the file is yet to arrive."""
        return "unfinished" in self.traits

    @property
    def is_ort_format(self) -> bool:
        return "ort" in self.traits


class Subscription(Struct, frozen=True, gc=False, omit_defaults=True):
    """A model is needed in one configuration. This is what that last resolved to."""

    # The id of the plan.
    plan: str = ""
    # The keys of the artifacts that would serve it. A build has the first.
    keys: tuple[str, ...] = ()
    # When an app or a command last requested it; 0 if only a watched folder needs it.
    asked: float = 0.0
    watched: bool = False
    # The state and the reason, if this configuration cannot be served.
    refusal: tuple[State, str] | None = None
    # Why there is no artifact, or why there was none before the last build.
    cause: Cause = Cause("new", "it had not been built before")
    # The keys of the file's previous content. They are spared, so that reverting it is a hit.
    previous: tuple[str, ...] = ()
    # Whether an app loaded the model before its keys were known. They get the heat for that later.
    loaded: bool = False
    # If only default sessions have requested it, the size of the file at the first; else 0.
    implicit_size: int = 0

    def __post_init__(self) -> None:
        force_setattr(self, "plan", intern(self.plan))
        force_setattr(self, "keys", tuple(map(intern, self.keys)))
        force_setattr(self, "cause", Cause._make(map(intern, self.cause)))

    @property
    def latest_keys(self) -> tuple[str, ...]:
        """While the file is being written and has no keys, those that it had."""
        return self.keys or self.previous

    @property
    def is_explicit(self) -> bool:
        return bool(self.asked) and not self.implicit_size

    @property
    def insists(self) -> bool:
        """Whether its artifact is kept even if it gains nothing."""
        return self.watched or not self.implicit_size

    @property
    def is_evicted(self) -> bool:
        """Warming does not rebuild such an artifact, or a tree larger than the cap would churn."""
        return self.cause.kind == "evicted"


class Demand(Struct, frozen=True, gc=False):
    """All the subscriptions of one model."""

    path: str
    # By the id of each configuration.
    wants: dict[str, Subscription]


class Document(Struct, frozen=True, gc=False):
    """Something that many rows refer to by a short id: a configuration, a plan, or a probe."""

    id: str
    body: dict[str, Any]


class StoredFile(Struct, frozen=True, gc=False, array_like=True):
    size: int
    checksum: str
    # None until the checksum has been compared with the file in its final place.
    signature: Signature | None = None


class Artifact(Struct, gc=False):
    key: str
    # See FolderName.
    folder: str
    kind: str
    label: str
    files: dict[str, StoredFile]
    # How long ORT took to load the source.
    plain_seconds: float
    # When it was last handed out.
    used: float

    @classmethod
    def loan(cls, folder: str, *, label: str, used: float) -> "Artifact":
        """The row of a lent folder that has yet to be measured."""
        key = FolderName.parse(folder).key
        return cls(key, folder, "loan", label, {}, plain_seconds=ASSUMED_LOAN_SECONDS, used=used)

    def with_loan_size(self, size: int) -> "Artifact":
        """A lent folder's files keep changing, so its row has only their total size."""
        return replace(self, files={EP_CACHE: StoredFile(size, checksum="")})

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def is_loan(self) -> bool:
        return self.kind == "loan"

    @property
    def needed_as(self) -> str:
        """The key by which subscriptions refer to it."""
        loan_key = LoanKey.parse(self.key) if self.is_loan else None
        return loan_key.artifact_key if loan_key else self.key

    @property
    def is_pooled(self) -> bool:
        return FolderName.parse(self.folder).is_pooled

    @property
    def is_checked(self) -> bool:
        return TRIED in self.files or UNTRIED in self.files

    def serves(self, metadata: str) -> bool:
        """One with no graph at all is a provider's cache folder, which serves any metadata."""
        return graph_file(metadata) in self.files or not any(map(is_graph_file, self.files))

    def tensors(self) -> dict[str, StoredFile]:
        """The files that it may share with other artifacts."""
        files = self.files.items() if self.is_pooled else ()
        return {name: file for name, file in files if name.endswith(TENSOR)}

    def needed(self, metadata: str) -> list[str]:
        """The files that a load with this metadata reads, except the shared tensors."""
        graph = graph_file(metadata)
        if self.is_pooled:
            return [graph] if graph in self.files else []
        return [
            name
            for name in self.files
            if name == graph or not (name in (TRIED, UNTRIED) or is_graph_file(name))
        ]


class Use(Struct, gc=False):
    """How valuable an artifact is. The row outlives the artifact while a model needs its key."""

    key: str
    # The model that it was last built for, and the size of that file.
    path: str = ""
    source_size: int = 0
    # The artifact's size, and the seconds to create a session without it and with it.
    size: int = 0
    plain: float = 0.0
    load: float = 0.0
    # How often apps were given it, and how often that was without waiting for its build.
    loads: int = 0
    hits: int = 0
    # Its heat (see daemon/ranking.py) when the count of all requests was ``tick``.
    heat: float = 0.0
    tick: int = 0
    # When a file ceased to have this content, if one did, and whether it then had other content.
    orphaned: float = 0.0
    replaced: bool = False

    @property
    def saving(self) -> float:
        return max(0.0, self.plain - self.load)


class Cost(NamedTuple):
    """What it took to create one session."""

    # The time on the clock or the CPU time, whichever is less. The first is too high if the load
    # had to wait for a core, and the second if it used several.
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    # The memory that no other process can share, or 0 if the system does not tell.
    private_bytes: int = 0


# "slower" is against a plain session. "misplaced" means that ORT assigns a node of the artifact to
# another provider than in a plain session, which slows every inference.
Verdict = Literal["gains", "no gain", "slower", "misplaced"]


class Measurement(Struct, frozen=True, gc=False):
    """How an artifact compares with its source. The row outlives an artifact that is not kept."""

    key: str
    # One that could not be measured has no costs, and gets the benefit of the doubt.
    verdict: Verdict = "gains"
    # A plain session, the source with the artifact's load options, and the artifact.
    plain: Cost = Cost()
    source: Cost = Cost()
    artifact: Cost = Cost()

    @property
    def has_costs(self) -> bool:
        return self.plain != Cost()


class Failure(Struct, frozen=True, gc=False):
    # See FailureKey in daemon/failures.py.
    key: str
    reason: str
    at: float
    # "bypassed" if there is nothing to cache, as when the provider takes no node.
    state: Literal["failed", "bypassed"] = "failed"
    # When to try again, or 0 if the failure is permanent.
    retry_at: float = 0.0
    # The release of ortcache, and perhaps the settings, that it happened with. It ends with them.
    limits: str = ""


class Counter(Struct, gc=False):
    name: str
    value: float


class Event(Struct, frozen=True, gc=False):
    """One line of a model's history."""

    path: str
    at: float
    kind: str
    text: str


TABLES: dict[str, type[Struct]] = {
    "models": Model,
    "demands": Demand,
    "asks": Document,
    "plans": Document,
    "probes": Document,
    "artifacts": Artifact,
    "uses": Use,
    "measurements": Measurement,
    "failures": Failure,
    "counters": Counter,
}
# The newest migration in `migrations/versions`.
REVISION = "0003"
# These only lack tables, so they are read as they are, and migrated at the first write.
OLDER_REVISIONS = ("0001", "0002")


def graph_file(metadata: str) -> str:
    """An artifact has one small graph file for each metadata that it has served."""
    return f"model-{metadata}.onnx"


def is_graph_file(name: str) -> bool:
    return name.startswith("model-") and name.endswith(".onnx")
