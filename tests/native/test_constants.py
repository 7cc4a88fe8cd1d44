"""The C client's generated header must match the Python client."""

import sys

from tests.support.harness import ROOT, run


def test_the_generated_header_is_current():
    expected = run(sys.executable, ROOT / "scripts/write-native-constants.py", "--print").stdout
    committed = (ROOT / "native/constants.h").read_text()
    assert committed == expected, "run scripts/write-native-constants.py"
