import importlib
import sys

from benchmarks import common

SUITES = (
    *(
        "loading",
        "gain",
        "releases",
        "openvino",
        "plugins",
        "first",
        "bundles",
        "native",
        "native_bundles",
        "portable",
        "economy",
        "cold",
    ),
    *("commands", "sharing", "hashing", "serving", "startup", "remote", "windows"),
)

for suite in sys.argv[1:] or SUITES:
    if suite not in SUITES:
        sys.exit(f"there is no benchmark {suite!r}; choose from {', '.join(SUITES)}")
    print(f"\n## {suite}\n", flush=True)
    try:
        importlib.import_module(f"benchmarks.{suite}").main()
    except common.Skipped as reason:
        print(f"skipped: {reason}")
print(f"\nmissed: {'; '.join(common.missed)}" if common.missed else "\nno target was missed")
sys.exit(bool(common.missed))
