"""Refuses a PyTorch that is too old, before another module trips over it."""

import sys

import torch

_OLDEST_TORCH = (2, 10)

# Only the first two numbers count, so that a pre-release such as 2.10.0a0 passes.
if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
    _oldest = ".".join(map(str, _OLDEST_TORCH))
    raise ImportError(
        f"attentile needs PyTorch {_oldest} or later, and this is {torch.__version__}. Upgrade it: "
        f"{sys.executable} -m pip install --upgrade 'torch>={_oldest}'"
    )
