"""Sets the native heap model up from the profile and `PYTORCH_NPU_ALLOC_CONF`, and words its refusals."""

from __future__ import annotations

from npu_emu.core.session import Session
from npu_emu.native import library


def configure(session: Session) -> None:
    p = session.profile
    library.call(
        "heap_configure",
        tuple(
            map(
                int,
                (
                    p.capacity,
                    p.allocation_padding,
                    p.min_block,
                    p.small_request,
                    p.small_segment,
                    p.medium_request,
                    p.medium_segment,
                    p.large_rounding,
                    2**63 - 1,
                    p.medium_segment,
                    0,
                    0,
                    0,
                    1,
                    *[0] * 64,
                ),
            )
        ),
    )


@library.handler("host_must_hold")
def _hold(n: int) -> None:
    pass
