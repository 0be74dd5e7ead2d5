"""What the host's processor can do in the chip's place, and how its Python is spared work."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@contextmanager
def without_collecting() -> Iterator[None]:
    """For loading our modules and tables. They make no garbage, but a collection would walk all of torch's objects."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@cache
def half_units() -> frozenset[torch.dtype]:
    """The half types whose matrix products this CPU does in hardware, summing in float32 as the cube unit does.

    Any other half type is several times quicker through float32.
    """
    loaded = sys.modules["torch"]
    present = {
        loaded.bfloat16: loaded.cpu._is_avx512_bf16_supported(),
        loaded.float16: loaded.backends.mkldnn.is_available() and loaded.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return frozenset(dtype for dtype in present if present[dtype])
