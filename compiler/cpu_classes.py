"""Which of the CPU's flags make no difference to an artifact.

CPUs that agree in all other flags are one class, and share artifacts. The lists here name what has
been ruled out, so a flag that they do not know stays in the key. Each item is a prefix of a flag
with a space after it: "sse4a " is one flag, "sve" a family, and "" all of them.
"""

from collections.abc import Sequence

from ortcache.compiler.ask import Ask, Provider
from ortcache.compiler.provider_options import description_of

# The newest release of ORT that these lists were checked against. Its source up to 1.24 was read,
# and its later libraries were searched for the instructions. A later one may use any of them.
CHECKED_RELEASE = (1, 32)
ALL = ("",)
# Nothing uses AMD's SSE4a. On x86, "sme" and "smep" are security features.
_NOT_X86_VECTORS = ("sse4a ", "sme")
_UNUSED_BY_ORT_ON_X86 = (
    *("avx512_bf16 ", "avx512_fp16 ", "avx512_bitalg ", "avx512_vpopcntdq ", "avx512vbmi "),
    *("avx512_vbmi2 ", "avx512ifma ", "avx512cd ", "avx512_vp2intersect ", "amx_bf16 ", "fma4 "),
)
_UNUSED_BY_ORT_ON_ARM = (
    *("asimdrdm ", "sveaes ", "svepmull ", "svebitperm ", "svesha3 ", "svesm4 "),
)
# ORT has kernels for these, but changes the graph for them only under QUANT_PRECISION.
_X86_INTEGERS = ("avx512_vnni ", "avx_vnni ", "amx_int8 ", "amx_tile ")
QUANT_PRECISION = "session.x64quantprecision"
# Windows does not report those flags, so there the CPU's maker and model stand in for them.
_X86_MODELS = ("AuthenticAMD-", "GenuineIntel-")
# The Arm flags that do not decide where ORT inserts float16 casts.
_ARM_BESIDES_FLOAT16 = ("asimddp ", "asimdfhm ", "asimdrdm ", "sve", "sme", "i8mm ", "bf16 ")


def ignored_flags(
    cpu: str, ask: Ask, providers: Sequence[Provider], release: tuple[int, ...]
) -> list[str]:
    """Return the flags that do not shape an artifact for these active providers on this CPU."""
    needs = {description_of(one).cpu_needs(one.options) for one in providers} - {"graph"}
    # The nodes beside an engine are saved without a layout, so they need no class either.
    if needs == {"architecture"}:
        return list(ALL)
    machine, *flags = cpu.split() or [""]
    is_x86 = machine in ("x86_64", "AMD64")
    ignored = list(_NOT_X86_VECTORS if is_x86 else ())
    if needs or release > CHECKED_RELEASE:
        return ignored
    ignored += _UNUSED_BY_ORT_ON_X86 if is_x86 else _UNUSED_BY_ORT_ON_ARM
    if is_x86 and not depends_on_integer_kernels(ask):
        ignored += _X86_INTEGERS
        # Before 2020, Windows reported neither AVX nor AVX-512, and only the model tells.
        if machine == "AMD64" and "avx" in flags:
            ignored += _X86_MODELS
    return ignored


def depends_on_integer_kernels(ask: Ask) -> bool:
    return ask.config_entries.get(QUANT_PRECISION) == "1"


def ignored_by_portable(cpu: str, *, has_float16_casts: bool) -> list[str]:
    """Return the flags that do not matter to a graph that was saved without a layout.

    ORT inserts casts around the float16 operators that a CPU lacks, at every optimization level.
    Those differ among Arm's CPUs, and a graph with them rounds differently from one without.
    """
    is_arm = cpu.lower().startswith(("aarch64", "arm"))
    return list(_ARM_BESIDES_FLOAT16 if is_arm and has_float16_casts else ALL)
