"""What the chip refuses in the operators built on a softmax."""

from __future__ import annotations

from ._agreement import broadcasts, rank, same_dtype, shape
from ._contract import Contract, constraints

_MASKED = "Ascend/op-plugin: torch_npu-npu_scaled_masked_softmax.md; hicann/ops-nn: vfusion/scaled_masked_softmax_v2"
_NO_ZLOSS = "The z-loss (lse_square_scale_for_zloss, return_zloss)"


def _masked(c: Contract, name: str, legacy_kernel: str) -> None:
    x, mask = c[name], c["mask"]
    if c.profile.legacy_kernels:
        c.kernel = legacy_kernel
    else:
        rank(c, name, 4, 4)
        rank(c, "mask", 4, 4)
        c.tiling(mask.shape[2:] == x.shape[2:], "x and mask height or width not equal.")
    c.listed_dtypes()
    c.require(broadcasts(mask.shape, x.shape), f"mask {list(mask.shape)} does not broadcast to {list(x.shape)}.")
    c.doubt(not c["fixed_triu_mask"], "fixed_triu_mask is documented as unfinished.")
    if limit := c.number("max_width"):
        c.tiling(x.dim() and 0 < x.shape[-1] <= limit, f"x dim 3 should in (0, {limit}].")
    if multiple := c.number("side_multiple"):
        fits = all(side and c.within("max_width", side) and side % multiple == 0 for side in x.shape[-2:])
        detail = f"The last two axes must be multiples of {multiple} up to {limit}, but are {list(x.shape[-2:])}."
        c.tiling(fits, detail)


@constraints("npu_scaled_masked_softmax", kernel="aclnnScaledMaskedSoftmax", source=_MASKED)
def scaled_masked_softmax(c: Contract) -> None:
    """a bool mask that broadcasts to x, whose last two axes are limited in length"""
    _masked(c, "x", "ScaledMaskedSoftmax")


@constraints("npu_scaled_masked_softmax_backward", kernel="aclnnScaledMaskedSoftmaxBackward", source=_MASKED)
def scaled_masked_softmax_backward(c: Contract) -> None:
    """as the forward operator, with a gradient like y"""
    _masked(c, "y", "ScaledMaskedSoftmaxGrad")
    same_dtype(c, "y", "y_grad")
    shape(c, "y_grad", c["y"].shape)


def _classified(c: Contract, name: str) -> None:
    c.listed_dtypes()
    rank(c, name, 2, 2, tiling=True)
    shape(c, "target", c[name].shape[:1], tiling=True)
    shape(c, "weight", c[name].shape[1:], tiling=True)
    reduction, smoothing = c["reduction"], c["label_smoothing"]
    c.tiling(reduction in ("mean", "sum", "none"), f"reduction must be mean, sum or none, not {reduction}.")
    c.tiling(0 <= smoothing <= 1, f"labelSmoothing must be in [0, 1], but is {smoothing}.")
    c.emulated(not c["lse_square_scale_for_zloss"], _NO_ZLOSS)


@constraints("npu_cross_entropy_loss", kernel="aclnnCrossEntropyLoss", source="hicann/ops-nn: loss/cross_entropy_loss")
def cross_entropy_loss(c: Contract) -> None:
    """input is [N, C], target is [N] and weight is [C] in float32"""
    _classified(c, "input")
    c.emulated(not c["return_zloss"], _NO_ZLOSS)
    if limit := c.number("max_rows"):
        c.doubt(len(c["input"]) <= limit, f"at most {limit} rows are documented.")


@constraints(
    "npu_cross_entropy_loss_backward",
    kernel="aclnnCrossEntropyLossGrad",
    source="hicann/ops-nn: loss/cross_entropy_loss_grad",
)
def cross_entropy_loss_backward(c: Contract) -> None:
    """log_prob is [N, C], target is [N] and weight is [C] in float32"""
    _classified(c, "log_prob")
    c.emulated(all(c[name] is None or not c[name].numel() for name in ("grad_zloss", "lse_for_zloss")), _NO_ZLOSS)


@constraints(
    "npu_top_k_top_p", kernel="aclnnApplyTopKTopP", source="hicann/ops-nn: index/apply_top_k_top_p_with_sorted"
)
def top_k_top_p(c: Contract) -> None:
    """logits is a matrix, with one p in its dtype or one int32 k for each row"""
    c.require(c["p"] is not None or c["k"] is not None, "p and k cannot both be null.")
    same_dtype(c, "logits", "p")
    rank(c, "logits", 2, 2)
    shape(c, "p", c["logits"].shape[:1])
    shape(c, "k", c["logits"].shape[:1])
