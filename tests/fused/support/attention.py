"""Attention as the textbook writes it, in float64, for the tests of the fused attention operators."""

import torch


def textbook(q, k, v, scale, visible=None, bias=None, sink=None, kept=None):
    """Takes tensors by batch, head, token and channel. Gives the output and the scores, with hidden ones at -inf."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("bnqd,bnkd->bnqk", q.double(), k) * scale + (0 if bias is None else bias.double())
    visible = torch.tensor(True) if visible is None else visible
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sink is None else sink.double().exp().view(-1, 1, 1))
    weights = weights / total.clamp_min(1e-100) * (1 if kept is None else kept)
    return torch.einsum("bnqk,bnkd->bnqd", weights, v), scores.masked_fill(~visible, -torch.inf)


def band(rows, columns, before, after):
    return torch.ones(rows, columns, dtype=torch.bool).triu(-before).tril(after)


def lay(x, layout):
    """From batch, head, token and channel. Packed layouts take a batch of one."""
    if layout in ("BSH", "SBH"):
        return lay(x, layout[:2] + "ND").flatten(2)
    if len(layout) == 3:
        return lay(x, "B" + layout.replace("T", "S"))[0]
    return torch.einsum(f"BNSD->{layout}", x).contiguous()


def operands(batches, heads, kv_heads, rows, columns, size=16, value_size=None, dtype=torch.float32):
    shapes = (heads, rows, size), (kv_heads, columns, size), (kv_heads, columns, value_size or size)
    return [torch.randn(batches, *shape).to(dtype) for shape in shapes]


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu_(1).npu()


def close(got, expected, tolerance=None):
    tolerance = tolerance or {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}[got.dtype]
    torch.testing.assert_close(got.detach().cpu().double(), expected.double(), rtol=tolerance, atol=tolerance)
