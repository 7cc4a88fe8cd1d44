"""The test cases that onnx ships for each operator, as a corpus of small and varied models."""

import functools
import warnings

import numpy as np


@functools.cache
def cases():
    """Return the cases in a fixed order and with seeded data. Generating them is slow."""
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(None), key=lambda case: case.name)
