"""`npu_fusion_attention` and its gradient, against the textbook formula."""

from itertools import accumulate

import pytest
import torch
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from fused.support.attention import band, close, lay, operands, textbook, triangle
from fused.support.fakes import check_fake
from npu_emu.ops.fused.attention import core, fusion
from support import kinds

attention = torch_npu.npu_fusion_attention
FAR = 10_000


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these small problems cross the edges of tiles, in rows and in batches."""
    monkeypatch.setattr(core, "_TILE_ROWS", 3)
    monkeypatch.setattr(core, "_TILE_SCORES", 200)


def agree(run, formula, *tensors):
    """The two functions have the same value and the same gradients."""
    here = [each.npu().requires_grad_() for each in tensors]
    there = [each.double().requires_grad_() for each in tensors]
    got, expected = run(*here), formula(*there)
    close(got, expected)
    incoming = torch.randn(got.shape).to(got.dtype)
    got.backward(incoming.npu())
    expected.backward(incoming.double())
    for mine, theirs in zip(here, there, strict=True):
        close(mine.grad, theirs.grad)


def packed_textbook(rows, columns, q, k, v, each=lambda index, height, width: {}):
    pieces = zip(q.split(rows, 2), k.split(columns, 2), v.split(columns, 2), strict=True)
    return [textbook(*piece, 0.3, **each(i, rows[i], columns[i])) for i, piece in enumerate(pieces)]


def packed(rows, columns, q, k, v, op=attention, **keywords):
    ends = {"actual_seq_qlen": list(accumulate(rows)), "actual_seq_kvlen": list(accumulate(columns))}
    return op(*(lay(each, "TND") for each in (q, k, v)), q.shape[1], "TND", scale=0.3, **ends | keywords)


def joined(results):
    return lay(torch.cat([output for output, _ in results], 2), "TND")


@settings(max_examples=25)
@given(
    layout=st.sampled_from(["BSH", "SBH", "BSND", "BNSD"]),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    value_size=st.sampled_from([3, 8]),
    mask_shape=st.sampled_from(["SS", "11", "B1", "BN"]),
)
def test_layouts_grouped_heads_and_masks(layout, sizes, value_size, mask_shape):
    batches, kv_heads, group, rows, columns = sizes
    heads = kv_heads * group
    leading = {"SS": (), "11": (1, 1), "B1": (batches, 1), "BN": (batches, heads)}[mask_shape]
    mask = torch.rand(*leading, rows, columns) < 0.3
    agree(
        lambda *qkv: attention(*(lay(x, layout) for x in qkv), heads, layout, atten_mask=mask.npu(), scale=0.3)[0],
        lambda *qkv: lay(textbook(*qkv, 0.3, ~mask)[0], layout),
        *operands(batches, heads, kv_heads, rows, columns, 8, value_size),
    )


@pytest.mark.parametrize("chip", ["ascend910b", "ascend950"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_have_the_real_shapes_and_dtypes(chip, dtype):
    q, k, v = operands(2, 4, 2, 5, 7, dtype=dtype)
    with npu_emu.use(chip):
        output, maximum, total, reserved, *numbers = attention(q.npu(), k.npu(), v.npu(), 4, "bnsd", scale=0.3)
        expected, scores = textbook(q, k, v, 0.3)
        assert (output.dtype, maximum.dtype, total.dtype) == (dtype, torch.float32, torch.float32)
        assert (reserved.shape, numbers) == ((0,), [0, 0, 2 * 4 * 5 * 7])
        close(output, expected)
        close(maximum, scores.amax(-1, keepdim=True).expand(2, 4, 5, 8))
        close(maximum + total.log(), scores.logsumexp(-1, keepdim=True).expand(2, 4, 5, 8))


def test_the_scale_defaults_to_one():
    """A wrapper ported from flash-attn expected 1 / sqrt(D), and got other values without an error."""
    q, k, v = (torch.randn(1, 2, 16, 64).half() for _ in range(3))
    got = attention(q.npu(), k.npu(), v.npu(), 2, "BNSD")[0].cpu().double()
    assert [torch.allclose(got, textbook(q, k, v, scale)[0], atol=0.05) for scale in (1.0, 0.125)] == [True, False]


@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (5, 9), (9, 5)])
@pytest.mark.parametrize(
    ("mode", "before", "after"), [(0, 2, 1), (0, 4, -1), (1, 0, 0), (2, 1, 1), (3, 1, 1), (4, 2, 1)]
)
def test_sparse_modes(mode, before, after, rows, columns):
    extra = columns - rows
    limits = [(before, after), (FAR, FAR), (FAR, 0), (FAR, extra), (before - extra, after + extra)][mode]
    visible = band(rows, columns, *limits)
    keywords = {
        "atten_mask": triangle() if mode > 1 else (~visible).npu(),
        "pre_tockens": before,
        "next_tockens": after,
    }
    agree(
        lambda *qkv: attention(*qkv, 2, "BNSD", scale=0.3, sparse_mode=mode, **keywords)[0],
        lambda *qkv: textbook(*qkv, 0.3, visible)[0],
        *operands(2, 2, 1, rows, columns),
    )


@pytest.mark.parametrize("mode", [5, 6])
def test_prefix_modes(mode):
    prefix = [3, 6]
    visible = torch.stack([band(6, 8, FAR, 2) | (torch.arange(8) < each) for each in prefix])[:, None]
    lower = (torch.arange(2048) >= 1024).expand(1024, -1).npu()
    mask = (~visible).npu() if mode == 5 else torch.cat([triangle(), lower])
    agree(
        lambda *qkv: attention(*qkv, 2, "BNSD", atten_mask=mask, scale=0.3, prefix=prefix, sparse_mode=mode)[0],
        lambda *qkv: textbook(*qkv, 0.3, visible)[0],
        *operands(2, 2, 2, 6, 8),
    )


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3)), max_size=3), st.sampled_from([0, 1, 2, 3]))
def test_packed_sequences(more, mode):
    rows, columns = [2, *(a for a, _ in more)], [4, *(a + b for a, b in more)]
    hidden = torch.rand(max(rows), max(columns)) < 0.3
    mask = [None, hidden.npu(), triangle(), triangle()][mode]

    def each(_, height, width):
        causal = band(height, width, FAR, (width - height) * (mode == 3))
        return {"visible": [None, ~hidden[:height, :width], causal, causal][mode]}

    agree(
        lambda *qkv: packed(rows, columns, *qkv, atten_mask=mask, sparse_mode=mode)[0],
        lambda *qkv: joined(packed_textbook(rows, columns, *qkv, each)),
        *operands(1, 4, 2, sum(rows), sum(columns)),
    )


def test_modes_7_and_8_give_the_pieces_of_a_sequence_cut_between_devices():
    q, k, v = (each.npu() for each in operands(1, 2, 2, 7, 9))
    whole = {mode: packed([3, 4], [3, 6], q, k, v, atten_mask=triangle(), sparse_mode=mode)[0] for mode in (2, 3)}
    keywords = {"atten_mask": triangle(), "pre_tockens": 6}
    first = packed([3, 2], [3, 6], q[:, :, :5], k, v, sparse_mode=7, next_tockens=-2, **keywords)[0]
    close(first, whole[3][:5].cpu())
    rest = [torch.cat([x[:, :, start:], x[:, :, :3]], 2) for x, start in ((q, 5), (k, 3), (v, 3))]
    second = packed([2, 3], [6, 3], *rest, sparse_mode=8, next_tockens=-2, **keywords)[0]
    close(second, torch.cat([whole[2][5:], whole[2][:3]]).cpu())


def test_packed_statistics_are_stored_head_by_head_unless_asked():
    q, k, v = operands(1, 2, 2, 5, 7)
    maxima = [scores[0].amax(-1) for _, scores in packed_textbook([2, 3], [3, 4], q, k, v)]
    by_head, by_token = (
        packed([2, 3], [3, 4], q.npu(), k.npu(), v.npu(), softmax_layout=layout)[1] for layout in ("", "TND")
    )
    assert by_head.shape == by_token.shape == (5, 2, 8)
    close(by_head[..., 0].flatten(), torch.cat([each.flatten() for each in maxima]))
    close(by_token[..., 7], torch.cat(maxima, 1).T)


def test_a_packed_mask_may_cover_all_the_sequences():
    (q, k, v), hidden = operands(1, 2, 2, 5, 7), torch.rand(5, 7) < 0.3
    visible = torch.block_diag(torch.ones(2, 3), torch.ones(3, 4)).bool() & ~hidden
    got = packed([2, 3], [3, 4], q.npu(), k.npu(), v.npu(), atten_mask=hidden.npu())[0]
    close(got, lay(textbook(q, k, v, 0.3, visible)[0], "TND"))


def test_trailing_zeros_leave_sequences_out():
    q, k, v = operands(1, 2, 2, 6, 6)
    got = packed([], [], q.npu(), k.npu(), v.npu(), actual_seq_qlen=[4, 0], actual_seq_kvlen=[4, 0])[0]
    close(got[:4], joined(packed_textbook([4, 2], [4, 2], q, k, v))[:4])


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (1, 4, 5, 7), (2, 4, 1, 7)])
def test_pse_is_scaled_with_the_scores_and_sinks_take_a_share(shape, monkeypatch):
    monkeypatch.setenv("NPU_EMU_CANN", "9.0.0")  # later ones take no sink with float32 in backward
    with npu_emu.use("ascend910b"):
        agree(
            lambda q, k, v, pse, sink: attention(q, k, v, 4, "BNSD", pse, scale=0.3, sink=sink)[0],
            lambda q, k, v, pse, sink: textbook(q, k, v, 0.3, bias=pse * 0.3, sink=sink)[0],
            *operands(2, 4, 2, 5, 7),
            torch.randn(shape),
            torch.randn(4),
        )


def test_packed_pse():
    def formula(q, k, v, pse):
        pieces = pse.split([2 * 2 * 3, 2 * 3 * 4])
        return joined(
            packed_textbook([2, 3], [3, 4], q, k, v, lambda i, *size: {"bias": pieces[i].view(2, *size) * 0.3})
        )

    agree(
        lambda q, k, v, pse: packed([2, 3], [3, 4], q, k, v, pse=pse)[0],
        formula,
        *operands(1, 2, 2, 5, 7),
        torch.randn(36),
    )


def test_alibi_from_its_last_rows_and_from_slopes(monkeypatch):
    monkeypatch.undo()
    q, k, v = operands(1, 2, 2, 1030, 1030)
    slopes, distance = torch.tensor([0.5, 0.01]), (torch.arange(1030)[:, None] - torch.arange(1030)).abs()
    alibi, visible = -slopes.view(1, 2, 1, 1) * distance, band(1030, 1030, FAR, 0)
    arguments, causal = (
        (q.npu(), k.npu(), v.npu(), 2, "BNSD"),
        {"atten_mask": triangle(), "sparse_mode": 2, "scale": 0.3},
    )
    close(
        attention(*arguments, alibi[:, :, -1024:].npu(), **causal)[0], textbook(q, k, v, 0.3, visible, alibi * 0.3)[0]
    )
    root = -slopes.view(1, 2, 1, 1) * distance.sqrt()
    for kind, pse, bias in (0, alibi, alibi), (2, slopes, alibi), (3, slopes, root):
        got = torch_npu.npu_fusion_attention_v2(*arguments, pse=pse.npu(), pse_type=kind, **causal)[0]
        close(got, textbook(q, k, v, 0.3, visible, bias)[0])


@pytest.mark.usefixtures("on_950")  # the others take rope parts only in bfloat16
def test_rope_parts_extend_queries_and_keys():
    def run(q, k, v):
        ropes = {"query_rope": lay(q[..., 128:], "TND"), "key_rope": lay(k[..., 128:], "TND")}
        return packed([2, 3], [3, 4], q[..., :128], k[..., :128], v, torch_npu.npu_fusion_attention_v2, **ropes)[0]

    agree(run, lambda *qkv: joined(packed_textbook([2, 3], [3, 4], *qkv)), *operands(1, 2, 1, 5, 7, 192, 16))


def drawn(count, keep, seed, offset=0):
    mask = torch_npu._npu_dropout_gen_mask(torch.ones(1).npu(), [count], 1 - keep, seed, offset)
    return mask, torch.tensor([byte >> bit & 1 for byte in mask.tolist() for bit in range(8)])[:count] / keep


@pytest.mark.parametrize("op", [attention, torch_npu.npu_fusion_attention_v2, torch_npu.npu_fusion_attention_v3])
def test_backward_replays_the_dropout_mask(op):
    tensors, kept = operands(2, 2, 1, 5, 7), drawn(140, 0.7, 11)[1].view(2, 2, 5, 7)
    torch.npu.manual_seed(11)
    agree(
        lambda *qkv: op(*qkv, 2, "BNSD", scale=0.3, keep_prob=0.7)[0],
        lambda *qkv: textbook(*qkv, 0.3, kept=kept)[0],
        *tensors,
    )


def test_packed_dropout_takes_a_given_mask():
    mask, kept = drawn(36, 0.6, 5, 8)
    pieces = kept.split([12, 24])
    agree(
        lambda *qkv: packed([2, 3], [3, 4], *qkv, keep_prob=0.6, dropout_mask=mask, seed=5, offset=8)[0],
        lambda *qkv: joined(packed_textbook([2, 3], [3, 4], *qkv, lambda i, *size: {"kept": pieces[i].view(2, *size)})),
        *operands(1, 2, 2, 5, 7),
    )


def test_dropout_draws_from_the_generator_of_the_current_device():
    x = torch.randn(1, 2, 6, 8, device="npu:1")
    with torch.npu.device(1):
        torch.npu.manual_seed(3)
        first, second = (attention(x, x, x, 2, "BNSD", keep_prob=0.5) for _ in range(2))
    assert (first[4:6], second[4:6]) == ((3, 0), (3, 12))
    assert not torch.equal(first[0], second[0])
    assert abs(drawn(40_000, 0.8, 1)[1].mean() - 1) < 0.01


def test_each_replay_of_a_graph_drops_afresh():
    def step():
        x = torch.randn(1, 2, 6, 8, device="npu")
        return torch_npu.npu_fusion_attention_v3(x, x, x, 2, "BNSD", keep_prob=0.5)[0]

    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        output = step()
    torch.npu.manual_seed(3)
    eager = [step(), step()]
    torch.npu.manual_seed(3)
    for expected in eager:
        graph.replay()
        assert torch.equal(output, expected)


@pytest.mark.parametrize("keep", [1.0, 0.6])
def test_compiled_gradients_are_the_eager_ones(keep):
    def loss(x):
        return attention(x, x * 2, x + 1, 2, "BNSD", scale=0.3, keep_prob=keep)[0].square().sum()

    x, found = torch.randn(1, 2, 6, 8).npu().requires_grad_(), []
    for function in loss, torch.compile(loss, backend="aot_eager", fullgraph=keep == 1):
        torch.npu.manual_seed(3)
        found += torch.autograd.grad(function(x), x)
    close(found[1], found[0].cpu())


def test_the_gradient_operator_gives_a_blocks_share_under_the_whole_statistics():
    """Ring attention relies on this."""
    q, k, v = (each.npu().requires_grad_() for each in operands(1, 2, 2, 4, 8))
    output, maximum, total, *_ = attention(q, k, v, 2, "BNSD", scale=0.3)
    output.backward(dy := torch.randn_like(output))
    whole = {"softmax_max": maximum, "softmax_sum": total, "attention_in": output.detach(), "scale_value": 0.3}
    with torch.no_grad():
        blocks = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        left, right = (torch_npu.npu_fusion_attention_grad(q, *block, dy, 2, "BNSD", **whole) for block in blocks)
    close(left[0] + right[0], q.grad.cpu())
    close(torch.cat([left[1], right[1]], 2), k.grad.cpu())
    assert (left[3], left[4].shape) == (None, (0,))


def test_the_gradient_kernel_matches_finite_differences():
    torch.npu.init()
    forward, backward = fusion.attention, fusion.gradient

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, pse, sink):
            ctx.save_for_backward(q, k, v, pse, sink)
            return forward(q, k, v, 2, "BNSD", pse, scale=0.3, sink=sink)[0]

        @staticmethod
        def backward(ctx, dy):
            q, k, v, pse, sink = ctx.saved_tensors
            return backward(q, k, v, dy, 2, "BNSD", pse=pse, scale_value=0.3, sink=sink)

    tensors = *operands(1, 2, 1, 4, 3, 2), torch.randn(1, 2, 1, 3), torch.randn(2)
    assert torch.autograd.gradcheck(Attention.apply, [each.double().requires_grad_() for each in tensors])


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "TND"])
def test_fake_kernels(layout):
    q, k, v = (lay(each, layout).npu() for each in operands(1, 4, 2, 5, 7, 16, 8))
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 7]} if layout == "TND" else {}
    check_fake(attention, q, k, v, 4, layout, **ends)
    output, maximum, total, *_ = attention(q, k, v, 4, layout, **ends)
    saved = {"softmax_max": maximum, "softmax_sum": total, "attention_in": output}
    check_fake(torch_npu.npu_fusion_attention_grad, q, k, v, output, 4, layout, **saved, **ends)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def mask_of(*shape):
    return {"atten_mask": ones(*shape, dtype=torch.bool)}


def in_tnd(rows, columns):
    tensors = {name: ones(6, 4, 8) for name in ("query", "key", "value")}
    return tensors | {"input_layout": "TND", "actual_seq_qlen": rows, "actual_seq_kvlen": columns}


REFUSALS = {
    "head_num must > 0": lambda: {"head_num": 0},
    r"head_num is \[2\], but got query dim1 \[4\]": lambda: {"head_num": 2},
    "query should be 3 or 4 dimensional, but got 2": lambda: {"query": ones(4, 8)},
    "keep_prob value must be in range of": lambda: {"keep_prob": 0.0},
    "input_layout should be BSH/SBH/BNSD/BSND/TND": lambda: {"input_layout": "BHSD"},
    "not support input_layout BSH with dim_num 4": lambda: {"input_layout": "BSH"},
    r"range of \[0,6\], but got 7": lambda: {"sparse_mode": 7},
    "are not equal": lambda: {"key": ones(2, 2, 6, 8, dtype=torch.float32)},
    "qD and kD should be same": lambda: {"query": ones(2, 4, 5, 16)},
    "only support kD >= vD": lambda: {"value": ones(2, 2, 6, 16)},
    "Head dim must <= 768": lambda: {"query": ones(2, 4, 5, 800), "key": ones(2, 2, 6, 800)},
    "should be a multiple of n2Size": lambda: {"key": ones(2, 3, 6, 8), "value": ones(2, 3, 6, 8)},
    "only support bool or uint8": lambda: {"atten_mask": ones(5, 6)},
    r"unsupported atten_mask shape, the shape is \[2, 1, 1, 6\]": lambda: mask_of(2, 1, 1, 6),
    "atten mask dim should be 2 or 4": lambda: mask_of(2, 5, 6),
    r"atten_mask_shape to \[2048,2048\]": lambda: mask_of(5, 6) | {"sparse_mode": 3},
    "there is no valid data block": lambda: mask_of(5, 6) | {"pre_tockens": -1, "next_tockens": -1},
    "unsupported pse shape": lambda: {"pse": ones(2, 1, 5, 6)},
    "dropMask shapeSize is invalid": lambda: {"dropout_mask": ones(4, dtype=torch.uint8), "keep_prob": 0.5},
    "must be the same and cannot be empty": lambda: in_tnd([6], None),
    "need larger than respectively sum": lambda: in_tnd([3, 7], [3, 6]),
    "exist invalid row": lambda: in_tnd([4, 6], [2, 6]) | {"atten_mask": triangle(), "sparse_mode": 3},
    "same device": lambda: {"atten_mask": torch.ones(5, 6, dtype=torch.bool)},
    "padding_mask.* is not emulated": lambda: {"padding_mask": ones(2, 6)},
}


@pytest.mark.parametrize("text", REFUSALS)
def test_refusals(text):
    good = {"query": ones(2, 4, 5, 8), "key": ones(2, 2, 6, 8), "value": ones(2, 2, 6, 8)}
    with pytest.raises(RuntimeError, match=text):
        attention(**good | {"head_num": 4, "input_layout": "BNSD"} | REFUSALS[text]())


def test_masks_that_the_chip_silently_misreads_leave_findings():
    x = ones(1, 2, 4, 8)
    for mask, expected in (triangle(), []), (~triangle(), ["numerics"]), (None, ["numerics"]):
        with npu_emu.record() as found:
            attention(x, x, x, 2, "BNSD", atten_mask=mask, sparse_mode=3)
        assert kinds(found) == expected
