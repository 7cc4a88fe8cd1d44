"""onnx's backend node cases."""

import functools
import warnings

import numpy as np


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(None), key=lambda case: case.name)
