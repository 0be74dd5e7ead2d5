"""Kernels that torch does not have."""

import torch  # noqa: F401  With NPU_SOC set this imports our modules, so it must finish before any of them starts.
