"""Builds the C libraries of ``native/``. Everything else is declared in ``pyproject.toml``.

The libraries are optional: without a C compiler the installation succeeds, and has none of them.
"""

import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Leave out the interpreter's tag, since these are not Python modules."""
        return fullname.replace(".", "/") + ".so"

    def build_extensions(self) -> None:
        super().build_extensions()
        built = (Path(self.get_ext_fullpath(one.name)).exists() for one in self.extensions)
        self.extensions = self.extensions if all(built) else []


def library(
    name: str, sources: list[str], compile_flags: list[str], link_flags: list[str]
) -> Extension:
    return Extension(
        f"ortcache.native.{name}",
        sources,
        depends=glob("native/**/*.h", recursive=True),
        define_macros=[("_GNU_SOURCE", None)],
        extra_compile_args=["-std=c11", "-O2", "-g0", "-fvisibility=hidden", *compile_flags],
        extra_link_args=[f"-Wl,-z,now,-soname,{name}.so", *link_flags],
        optional=True,
    )


libraries = [
    library("libortcache", sorted(glob("native/*.c")), [], ["-pthread", "-Wl,-z,nodelete"]),
    # preload.c explains these flags. The hardening options would add calls that only glibc has.
    library(
        "libortcache_preload",
        ["native/preload/preload.c", "native/objects.c"],
        ["-fno-stack-protector", "-U_FORTIFY_SOURCE", "-Wp,-U_FORTIFY_SOURCE"],
        ["-nostdlib", "-Wl,-z,initfirst"],
    ),
    library("libortcache_audit", ["native/audit/audit.c"], [], []),
]
setup(
    ext_modules=libraries if sys.platform == "linux" else [], cmdclass={"build_ext": BuildLibraries}
)
