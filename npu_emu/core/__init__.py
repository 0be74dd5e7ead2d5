"""The core: which chip is active, and how its rules reach the native layer."""

import torch  # noqa: F401  With NPU_SOC set this imports our modules, so it must finish before any of them starts.
