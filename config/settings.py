"""The settings and their defaults. ``example.toml`` explains each."""

from typing import Annotated

from msgspec import Meta, Struct, field

from ortcache._common.protocol import DEFAULT_MIN_SAVING, OrtcacheError
from ortcache.config.names import alternatives, quoted
from ortcache.config.units import MAX_NUMBER, Duration, Size

Scalar = str | int | float | bool
# fnmatch takes quadratic time for some globs, so their length is limited.
Glob = Annotated[str, Meta(max_length=500)]
# The choices for a recipe's `optimization`, with ORT's number for each level.
LEVELS: dict[str, int] = {"disable": 0, "basic": 1, "extended": 2, "layout": 3, "all": 99}
QUANTIZATIONS = ("int8",)
PREPACKING = ("auto", "always", "never")
# A public key is written as this prefix and its 32 bytes in base64.
PUBLIC_KEY_PREFIX = "ed25519:"
DEFAULT_MIN_FREE = Size(500 * 10**6)


class Table(Struct, frozen=True, kw_only=True):
    """A table of the settings file."""


class Store(Table, frozen=True):
    max_size: Size = field(default_factory=lambda: Size(20 * 10**9))
    min_free: Size = field(default_factory=lambda: DEFAULT_MIN_FREE)

    def floor(self, disk_bytes: int) -> int:
        """Return the free space to keep. The default shrinks on a small disk, to allow builds."""
        is_default = self.min_free is DEFAULT_MIN_FREE
        return min(self.min_free, disk_bytes // 20) if is_default else self.min_free


class Build(Table, frozen=True):
    jobs: Annotated[int, Meta(ge=1, le=MAX_NUMBER)] = 2
    timeout: Duration = field(default_factory=lambda: Duration(2 * 3600))
    remember: Duration = field(default_factory=lambda: Duration(30 * 86400))
    min_saving: Duration = field(default_factory=lambda: Duration(DEFAULT_MIN_SAVING))
    prepacked_weights: str = "auto"


class Folder(Table, frozen=True):
    path: str = ""
    recipes: tuple[str, ...] = ()


class Watch(Table, frozen=True):
    folders: tuple[Folder, ...] = ()
    recipes: tuple[str, ...] = ()
    include: tuple[Glob, ...] = ("*.onnx",)
    exclude: tuple[Glob, ...] = ()
    rescan: Duration = field(default_factory=lambda: Duration(600))
    poll: bool = False


class Recipe(Table, frozen=True):
    providers: tuple[str, ...] = ()
    options: dict[str, Scalar] = {}
    config_entries: dict[str, Scalar] = {}
    optimization: str = "all"
    dimensions: dict[str, Annotated[int, Meta(ge=0, le=MAX_NUMBER)]] = {}
    python: str | None = None
    quantize: str | None = None


class Remote(Table, frozen=True):
    url: str | None = None
    upload: bool = False
    timeout: Duration = field(default_factory=lambda: Duration(10))
    options: dict[str, Scalar] = {}
    signing_key: str | None = None
    trusted_keys: tuple[str, ...] = ()


class Settings(Table, frozen=True):
    store: Store = Store()
    build: Build = Build()
    watch: Watch = Watch()
    remote: Remote = Remote()
    recipes: dict[str, Recipe] = {}

    def recipe(self, name: str) -> Recipe:
        if name not in self.recipes:
            raise OrtcacheError(
                f"there is no recipe {quoted(name)}{alternatives(name, self.recipes)}",
                f"add [recipes.{name}] to the settings; `ortcache config` shows their file",
            )
        return self.recipes[name]


def as_text(values: dict[str, Scalar]) -> dict[str, str]:
    """Convert options to strings, as ORT's Python API does."""
    return {key: str(value) for key, value in values.items()}
