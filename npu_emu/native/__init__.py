"""The C++ layer: its sources, their build and the calls in both directions."""

import torch  # noqa: F401  With NPU_SOC set this imports our modules, so it must finish before any of them starts.
