"""The attention operators for inference, against the textbook formula."""

from itertools import accumulate

import pytest
import torch
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from fused.support.attention import band, close, lay, operands, textbook, triangle
from fused.support.fakes import check_fake, static_by_default

score, score_v2 = torch_npu.npu_fused_infer_attention_score, torch_npu.npu_fused_infer_attention_score_v2
FAR = 10_000
LAYOUTS = [
    "BSH",
    "BSND",
    "BNSD",
    "NSD",
    "TND",
    "NTD",
    "BNSD_BSND",
    "BSH_BNSD",
    "BSND_BNSD",
    "NTD_TND",
    "TND_NTD",
    "BSH_NBSD",
    "BSND_NBSD",
    "BNSD_NBSD",
]


def halves(*sizes):
    return operands(*sizes, dtype=torch.float16)


def moved(keywords):
    return {name: each.npu() if isinstance(each, torch.Tensor) else each for name, each in keywords.items()}


def in_bnsd(q, k, v, op=score, **keywords):
    heads = "num_query_heads" if op is score_v2 else "num_heads"
    scale = {score: "scale", score_v2: "softmax_scale"}.get(op, "scale_value")
    usual = {heads: q.shape[1], scale: 0.2, "num_key_value_heads": k.shape[1], "input_layout": "BNSD"}
    return op(q.npu(), k.npu(), v.npu(), **usual | moved(keywords))


@pytest.mark.parametrize("chip", ["ascend910b", "ascend950"])
@pytest.mark.parametrize("layout", LAYOUTS)
@static_by_default
def test_layouts_and_lse(layout, chip, check):
    source, target = layout.split("_")[0], layout.split("_")[-1]
    latent = target == "NBSD" or layout == "TND_NTD"
    q, k, v = halves(2 if "B" in source else 1, 4, 1 if latent else 2, 3, 5, *((576, 512) if latent else (192, 128)))
    expected, scores = textbook(q, k, v, 0.2)
    keywords = {"num_query_heads": 4, "num_key_value_heads": k.shape[1], "softmax_scale": 0.2, "input_layout": layout}
    keywords |= {"actual_seq_qlen": [3], "actual_seq_kvlen": [5], "return_softmax_lse": True}
    with npu_emu.use(chip):
        tensors = [lay(each[..., :512], source).npu() for each in (q, k, v)]
        if latent:
            with pytest.raises(RuntimeError, match="the layout must be|head size must be"):
                score_v2(*tensors, **keywords)
            keywords |= {f"{name}_rope": lay(x[..., 512:], source).npu() for name, x in (("query", q), ("key", k))}
        output, lse = score_v2(*tensors, **keywords)
        close(output, lay(expected, target))
        close(lse, lay(scores.logsumexp(-1, keepdim=True), "TND" if "T" in layout else "BNSD"))
        check(score_v2, *tensors, **keywords)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), min_size=2, max_size=3), st.integers(0, 4))
def test_sequence_lengths_and_sparse_modes(lengths, mode):
    q, k, v = halves(len(lengths), 2, 1, 5, 7)
    hidden = torch.rand(len(lengths), 1, 6, 16) < 0.3  # larger than the scores, as the documents advise
    rows, columns = zip(*lengths, strict=True)
    keywords = {"actual_seq_lengths": rows, "actual_seq_lengths_kv": columns, "pre_tokens": 2, "next_tokens": 1}
    mask = triangle() if mode > 1 else hidden
    output, lse = in_bnsd(q, k, v, atten_mask=mask, sparse_mode=mode, softmax_lse_flag=True, **keywords)
    visible = torch.zeros(len(lengths), 1, 5, 7, dtype=torch.bool)
    for each, (height, width) in zip(visible, lengths, strict=True):
        extra = width - height
        limits = [(2, 1), (FAR, FAR), (FAR, 0), (FAR, extra), (2 - extra, 1 + extra)][mode]
        each[:, :height, :width] = band(height, width, *limits)
    expected, scores = textbook(q, k, v, 0.2, visible & ~hidden[..., :5, :7] if mode < 2 else visible)
    close(output, expected)
    close(lse, scores.logsumexp(-1, keepdim=True).nan_to_num(neginf=torch.inf))


def paged(x, table, form):
    """Scatters sequences of whole blocks over a cache."""
    blocks = x.unflatten(2, (table.shape[1], -1)).transpose(1, 2).flatten(0, 1)
    cache = torch.empty_like(blocks).index_copy_(0, table.flatten().long(), blocks)
    if form == "strips":
        return cache.unflatten(3, (-1, 16)).transpose(2, 3).contiguous()
    return lay(cache, form)


@pytest.mark.parametrize("form", ["BSH", "BNSD", "strips"])
@pytest.mark.parametrize("rope", [0, 64])
def test_packed_queries_over_a_paged_cache(form, rope):
    rows, columns = [4, 1, 2], [20, 33, 2]
    q, k, v = halves(3, 4, 2, 4, 48, 128 + rope, 128)
    table, sink = torch.randperm(9).view(3, 3).int(), torch.randn(4).bfloat16()
    if not rope and form == "BSH":  # this takes another kernel, which wants the query's dtype
        sink = sink.half()
    query = lay(torch.cat([q[[i], :, :count] for i, count in enumerate(rows)], 2), "TND")
    keywords = {"query_rope": query[..., 128:], "key_rope": paged(k[..., 128:], table, form)} if rope else {}
    keywords |= {"actual_seq_qlen": list(accumulate(rows)), "actual_seq_kvlen": columns, "learnable_sink": sink}
    keywords |= {"block_table": table, "block_size": 16, "atten_mask": triangle(), "sparse_mode": 3}
    tensors = (each.npu() for each in (query[..., :128], paged(k[..., :128], table, form), paged(v, table, form)))
    output, lse = score_v2(
        *tensors, num_query_heads=4, num_key_value_heads=2, softmax_scale=0.1, input_layout="TND", **moved(keywords)
    )
    expected = [
        textbook(q[[i], :, :a], k[[i], :, :b], v[[i], :, :b], 0.1, band(a, b, FAR, b - a), sink=sink)[0]
        for i, (a, b) in enumerate(zip(rows, columns, strict=True))
    ]
    close(output, lay(torch.cat(expected, 2), "TND"))
    assert lse.shape == (0,)


def test_packed_keys_take_running_totals():
    q, k, v = halves(1, 2, 2, 5, 5, 64)
    visible = torch.block_diag(band(2, 2, FAR, 0), band(3, 3, FAR, 0))
    keywords = {
        "actual_seq_lengths": [2, 5],
        "actual_seq_lengths_kv": [2, 5],
        "atten_mask": triangle(),
        "sparse_mode": 3,
    }
    output, _ = score(*(lay(x, "TND").npu() for x in (q, k, v)), num_heads=2, scale=0.2, input_layout="TND", **keywords)
    close(output, lay(textbook(q, k, v, 0.2, visible)[0], "TND"))


def test_a_block_outside_the_cache_is_not_made_up():
    q, k, v = halves(1, 2, 2, 1, 16)
    keywords = {"block_table": torch.tensor([[0, -1]]).int(), "block_size": 16}
    close(in_bnsd(q, k, v, actual_seq_lengths_kv=[16], **keywords)[0], textbook(q, k, v, 0.2)[0])
    with pytest.raises(npu_emu.NotEmulatedError, match="holds -1, which is outside a cache of 1 blocks"):
        in_bnsd(q, k, v, actual_seq_lengths_kv=[17], **keywords)


@pytest.mark.usefixtures("on_950")
def test_a_tree_mask_covers_the_draft_tokens():
    q, k, v = halves(2, 2, 1, 3, 6, 192, 128)
    tree = torch.tensor([[[0, 1, 1], [0, 0, 1], [0, 1, 0]], [[0, 1, 1], [1, 0, 1], [0, 1, 0]]]).bool()
    visible = torch.cat([torch.ones(2, 3, 3).bool(), ~tree], 2)[:, None]
    keywords = {"query_rope": q[..., 128:], "key_rope": k[..., 128:], "atten_mask": tree, "sparse_mode": 9}
    close(in_bnsd(q[..., :128], k[..., :128], v, score_v2, **keywords)[0], textbook(q, k, v, 0.2, visible)[0])


def test_a_shared_prefix_and_a_bias_that_is_added_after_scaling():
    (q, k, v), (_, *shared), pse = halves(2, 2, 2, 3, 5), halves(1, 2, 2, 1, 4), torch.randn(1, 2, 3, 8).half()
    keywords = {"key_shared_prefix": shared[0], "value_shared_prefix": shared[1], "actual_shared_prefix_len": [3]}
    whole = (torch.cat([a[:, :, :3].expand(2, -1, -1, -1), b], 2) for a, b in zip(shared, (k, v), strict=True))
    close(in_bnsd(q, k, v, pse_shift=pse, **keywords)[0], textbook(q, *whole, 0.2, bias=pse)[0])


def test_left_padding():
    q, k, v = halves(1, 2, 2, 6, 8)
    keywords = {"query_padding_size": torch.tensor([1]), "kv_padding_size": torch.tensor([2])}
    output, _ = in_bnsd(q, k, v, actual_seq_lengths=[3], actual_seq_lengths_kv=[4], **keywords)
    close(output[:, :, 2:5], textbook(q[:, :, 2:5], k[:, :, 2:6], v[:, :, 2:6], 0.2)[0])


QUANTISED = {  # mode, the shape that the operator takes, the same by batch, head, token and channel
    "tensor": (0, (1,), (1, 1, 1, 1)),
    "channel": (0, (1, 32), (1, 2, 1, 16)),
    "token": (1, (1, 3, 32), (3, 1, 32, 1)),
    "head": (2, (2,), (1, 2, 1, 1)),
    "token and head": (3, (3, 2, 32), (3, 2, 32, 1)),
    "paged token": (4, (3, 32), (3, 1, 32, 1)),
    "paged token and head": (5, (3, 2, 32), (3, 2, 32, 1)),
}


@pytest.mark.parametrize("kind", QUANTISED)
def test_int8_caches(kind):
    mode, shape, spread = QUANTISED[kind]
    q, order = torch.randn(3, 4, 1, 16).half(), [2, 0, 1] if mode > 3 else [0, 1, 2]
    keywords = {"block_table": torch.tensor(order).int()[:, None], "block_size": 32, "actual_seq_kvlen": [32]}
    stored, real = torch.randint(-128, 128, (2, 3, 2, 32, 16), dtype=torch.int8), []
    for name, x in zip(("key", "value"), stored, strict=True):
        dtype = torch.float16 if mode in (0, 2) else torch.float32  # the others are by token
        scale, offset = (torch.rand(shape) / 50).to(dtype), torch.randn(shape).to(dtype)
        keywords |= {f"dequant_scale_{name}": scale, f"dequant_offset_{name}": offset, f"{name}_quant_mode": mode}
        real.append(((x.float() + offset.view(spread)) * scale.view(spread))[order])
    close(in_bnsd(q, *stored, score_v2, **keywords)[0], textbook(q, *real, 0.2)[0])


def test_int4_caches_with_stacked_scales():
    q, numbers = torch.randn(1, 2, 1, 64).half(), torch.randint(-8, 8, (2, 1, 2, 5, 64))
    words = (numbers.unflatten(-1, (8, 8)) % 16 * 16 ** torch.arange(8)).sum(-1).int()
    scale = torch.rand(2, 2, 1, 64).half() / 4
    close(in_bnsd(q, *words, antiquant_scale=scale)[0], textbook(q, *numbers * scale[:, None].double(), 0.2)[0])


def test_float4_caches_with_a_scale_for_each_group():
    q, codes = torch.randn(2, 1, 1, 64).half(), torch.randint(0, 8, (2, 1, 5, 64), dtype=torch.uint8)
    exponents = torch.randint(124, 127, (1, 2, 1, 5, 2), dtype=torch.uint8)
    real = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long()] * 2 ** (exponents[0] - 127.0).repeat_interleave(
        32, -1
    )
    stored, keywords = codes[..., ::2] + 16 * codes[..., 1::2], {}
    for name in "key", "value":
        keywords |= {f"dequant_scale_{name}": exponents, f"dequant_scale_{name}_dtype": torch_npu.float8_e8m0fnu}
        keywords |= {f"{name}_dtype": torch_npu.float4_e2m1fn_x2, f"{name}_quant_mode": 6}
    with npu_emu.use("ascend950"):
        close(in_bnsd(q, stored, stored, score_v2, **keywords)[0], textbook(q, real, real, 0.2)[0])


def test_the_output_can_be_quantised():
    (q, k, v), scale, offset = halves(1, 2, 2, 3, 5, 32), torch.rand(2, 32) * 200, torch.randn(2, 32)
    output, _ = in_bnsd(q, k, v, quant_scale2=scale, quant_offset2=offset)
    expected = (textbook(q, k, v, 0.2)[0] * scale[:, None] + offset[:, None]).clamp(-128, 127)
    assert output.dtype == torch.int8
    assert (output.cpu() - expected).abs().max() < 0.501


@pytest.mark.parametrize(("op", "prefix"), [(score, "dequant"), (torch_npu.npu_prompt_flash_attention, "deq")])
def test_both_products_in_int8(op, prefix):
    q, k, v = (torch.randint(-9, 9, (1, 2, tokens, 32), dtype=torch.int8) for tokens in (3, 7, 7))
    first = torch_npu.npu_trans_quant_param(torch.tensor([1 / 16]).npu())
    scales = {f"{prefix}_scale1": first, "quant_scale1": torch.tensor([127.0])}
    with pytest.raises(RuntimeError, match="deqScale2 are required"):
        in_bnsd(q, k, v, op, **scales)
    output = in_bnsd(q, k, v, op, **scales, **{f"{prefix}_scale2": torch.tensor([0.5 / 127])})
    output = output[0] if op is score else output
    assert output.dtype == torch.float16
    close(output, textbook(q, k, v, 0.2 / 16)[0] * 0.5, 0.05)


@pytest.mark.parametrize(("suffix", "heads"), [("", "num_heads"), ("_v2", "num_query_heads")])
def test_out_overloads_in_a_graph(suffix, heads):
    name, keywords = f"npu_fused_infer_attention_score{suffix}", {heads: 2, "input_layout": "BNSD"}
    q, k, v = (each.npu() for each in halves(2, 2, 2, 1, 5))
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(q, k, v, **keywords)
    output, _ = getattr(torch_npu, f"_{name}_infer_output")(q, v, **keywords)
    op, lse, graph = getattr(torch_npu, name).out, q.new_empty(1), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        op(q, k, v, workspace=workspace, out=[output, lse], **keywords)
    q.normal_()
    graph.replay()
    close(output, textbook(q.cpu(), k.cpu(), v.cpu(), 1)[0])


def test_prompt_attention_is_causal_by_default_only_with_a_mask():
    (q, k, v), op = halves(2, 4, 2, 5, 5), torch_npu.npu_prompt_flash_attention
    causal = textbook(q, k, v, 0.2, band(5, 5, FAR, 0))[0]
    close(in_bnsd(q, k, v, op), textbook(q, k, v, 0.2)[0])
    close(in_bnsd(q, k, v, op, atten_mask=torch.zeros(5, 5).bool()), causal)
    close(in_bnsd(q, k, v, op, atten_mask=triangle(), sparse_mode=12), causal)
    check_fake(op, q.npu(), k.npu(), v.npu(), num_heads=4, num_key_value_heads=2, input_layout="BNSD_BSND")


def test_prompt_attention_keeps_float16_scores_unless_asked_for_precision():
    """The scores 4096 and 4097 are one number in float16."""
    q, k, v = torch.zeros(3, 1, 1, 2, 16).half()
    q[..., :2], k[..., 0], k[..., 1, 1], v[..., 1, :] = 1, 4096, 1, 1
    fast, precise = (
        in_bnsd(q, k, v, torch_npu.npu_prompt_flash_attention, scale_value=1.0, sparse_mode=mode) for mode in (0, 10)
    )
    close(fast, torch.full(q.shape, 0.5))
    close(precise, torch.ones(q.shape).sigmoid())


def test_incremental_attention_takes_key_lengths_and_a_mask_for_each_sequence():
    (q, k, v), hidden = halves(2, 4, 2, 1, 6), torch.tensor([[1, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0]]).bool()
    output = in_bnsd(q, k, v, torch_npu.npu_incre_flash_attention, atten_mask=hidden, actual_seq_lengths=[6, 4])
    visible = ~hidden & (torch.arange(6) < torch.tensor([[6], [4]]))
    close(output, textbook(q, k, v, 0.2, visible[:, None, None])[0])
    with pytest.raises(RuntimeError, match="S of query must be 1"):
        in_bnsd(*halves(2, 4, 2, 3, 6), torch_npu.npu_incre_flash_attention)


@pytest.mark.parametrize("name", ["npu_prompt_flash_attention", "npu_incre_flash_attention"])
def test_the_older_operators_are_withdrawn_on_950(name):
    with npu_emu.use("ascend950"), pytest.raises(RuntimeError, match=f"{name} is no longer supported on Ascend950"):
        in_bnsd(*halves(1, 2, 2, 1, 4), getattr(torch_npu, name))


def test_no_keys_give_zeros():
    assert not in_bnsd(*halves(1, 2, 2, 3, 0))[0].any()


PAGES = {"block_table": torch.tensor([[0], [1]]).int(), "block_size": 16, "actual_seq_lengths_kv": [4, 4]}
REFUSALS = {
    "num_heads should be greater than 0": {"num_heads": 0},
    "layout only support BSH": {"input_layout": "SBH"},
    "query's dim should be consistent": {"input_layout": "TND"},
    "in query shape must be equal to numHeads": {"num_heads": 2},
    "in key shape do not match numKeyValueHeads": {"num_key_value_heads": 0},
    "sparse_mode = 5 is out of range": {"sparse_mode": 5},
    r"attenMask shape must be \(2048, 2048\)": {"sparse_mode": 3},
    "must be larger than sK": {"atten_mask": torch.zeros(3, 8).bool()},
    "maskType should be bool, int8 or uint8": {"atten_mask": torch.zeros(3, 16)},
    r"lengths\[1\]\(17\) must be in range\[0, 16\]": {"actual_seq_lengths_kv": [4, 17]},
    "blockTable only support int32": PAGES | {"block_table": torch.tensor([[0], [1]])},
    "lengths are required when PA": PAGES | {"actual_seq_lengths_kv": None},
    "blocksize can not be 0": PAGES | {"block_size": 0},
    "must be given together": {"query_rope": torch.zeros(2, 4, 3, 64).half()},
    "must be null unless query is int8": {"quant_scale1": torch.ones(1)},
}


@pytest.mark.parametrize("text", REFUSALS)
def test_refusals(text):
    with pytest.raises(RuntimeError, match=text):
        in_bnsd(*halves(2, 4, 2, 3, 16), **REFUSALS[text])


def test_packed_queries_must_all_belong_to_a_sequence():
    x = torch.ones(8, 1, 128).half().npu()
    with pytest.raises(RuntimeError, match=r"queryT\(8\) must be equal to the last element of actualSequenceLengthQ"):
        score(x, x, x, input_layout="TND", actual_seq_lengths=[2, 6], actual_seq_lengths_kv=[2, 8])


def test_limits_that_only_some_chips_document():
    with pytest.raises(RuntimeError, match="not implemented for DT_FLOAT,"):
        in_bnsd(*operands(1, 2, 2, 3, 5))
    unaligned = halves(1, 2, 2, 3, 5, 24)
    with pytest.raises(RuntimeError, match="D should be 16 elements aligned"):
        in_bnsd(*unaligned)
    with npu_emu.use("ascend950"):
        close(in_bnsd(*unaligned)[0], textbook(*unaligned, 0.2)[0])


def test_what_the_kernel_for_packed_sequences_takes_is_only_doubted():
    q, k, v = halves(1, 65, 1, 2, 2, 32)
    bias, lengths = torch.randn(1, 65, 2, 2).half(), {"actual_seq_lengths": [2], "actual_seq_lengths_kv": [2]}
    tensors = (lay(each, "TND").npu() for each in (q, k, v))
    with npu_emu.record() as found:
        output, _ = score(
            *tensors, pse_shift=bias.npu(), num_heads=65, num_key_value_heads=1, input_layout="TND", **lengths
        )
    assert {"key.group_size", "pse_shift.packed"} <= {each.condition for each in found if each.kind == "unverified"}
    close(output, lay((q.double() @ k.double().mT + bias).softmax(-1) @ v.double(), "TND"))


def test_keys_without_heads_do_not_end_the_process():
    query, empty = torch.ones(2, 2, 4, 64).half().npu(), torch.ones(2, 0, 4, 64).half().npu()
    with pytest.raises(npu_emu.NotEmulatedError, match="cannot be computed"):
        torch_npu.npu_fused_infer_attention_score(query, empty, query, num_heads=2, input_layout="BNSD")
