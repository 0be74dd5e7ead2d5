"""transformers and diffusers, unpatched, through the branches that they take when they see torch_npu."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import npu_emu

pytestmark = pytest.mark.clients


@pytest.fixture(autouse=True, params=["ascend910b", "ascend950"])
def chip(request, fresh_chip):
    """These are correct programs, so neither chip has anything to say against the fused operators' arguments."""
    with npu_emu.use(request.param), npu_emu.record() as found:
        torch.manual_seed(0)
        yield
    assert [each for each in found if each.kind in ("error", "gap") or "attention" in each.op] == []


class Calls(TorchDispatchMode):
    """Counts the fused operators that run, and the layouts that attention is given."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "npu":
            name = op.overloadpacket.__name__
            self.seen[f"{name} {arguments[4]}" if name == "npu_fusion_attention" else name] += 1
        return op(*arguments, **keywords or {})


def error(got, expected):
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    return ((got - expected).norm() / expected.norm()).item()


def gradients(model):
    return torch.cat([each.grad.cpu().flatten().double() for each in model.parameters() if each.grad is not None])


def language_models(kind="llama", dtype=torch.float16, **changes):
    """The same weights with flash attention on the npu, and with eager attention in float32 on the CPU."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
    sizes |= {"pad_token_id": 0, "eos_token_id": None}
    flash, eager = (
        AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, **sizes | changes), attn_implementation=way, dtype=each
        )
        for way, each in (("flash_attention_2", dtype), ("eager", torch.float32))
    )
    eager.load_state_dict(flash.state_dict())
    return flash.npu(), eager


def batch(lengths, side="right"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(1, 64, mask.shape) * mask, "attention_mask": mask}


def on_npu(inputs):
    return {name: each.npu() if isinstance(each, torch.Tensor) else each for name, each in inputs.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize(("lengths", "layout"), [([9, 9], "BSND"), ([9, 4, 6], "TND")])
def test_flash_attention_trains_as_eager_attention_does(lengths, layout, dtype, tolerance):
    (flash, eager), inputs = language_models(dtype=dtype), batch(lengths)
    real = inputs["attention_mask"].bool()
    inputs["labels"] = inputs["input_ids"].masked_fill(~real, -100)
    with Calls() as calls:
        got = flash(**on_npu(inputs))
        got.loss.backward()
    expected = eager(**inputs)
    expected.loss.backward()
    assert calls.seen == {f"npu_fusion_attention {layout}": 2, "npu_fusion_attention_grad": 2}
    assert error(got.logits.cpu()[real], expected.logits[real]) < tolerance
    assert error(gradients(flash), gradients(eager)) < tolerance


@pytest.mark.parametrize("with_lengths", [False, True])
def test_packed_sequences_do_not_see_one_another(with_lengths):
    from transformers import DataCollatorWithFlattening

    (flash, eager), inputs = language_models(), batch([5, 8, 3])
    real = inputs["attention_mask"].bool()
    examples = [{"input_ids": ids[keep].tolist()} for ids, keep in zip(inputs["input_ids"], real, strict=True)]
    packed = DataCollatorWithFlattening(return_flash_attn_kwargs=with_lengths)(examples)
    with Calls() as calls:
        got = flash(**on_npu(packed), use_cache=False)
        got.loss.backward()
    expected = eager(**inputs, labels=inputs["input_ids"].masked_fill(~real, -100))
    expected.loss.backward()
    assert calls.seen["npu_fusion_attention TND"] == 2
    assert error(got.logits[0], expected.logits[real]) < 0.01
    assert error(gradients(flash), gradients(eager)) < 0.01


@pytest.mark.parametrize(("lengths", "layout"), [([6], "BSND"), ([6, 3], "TND")])
def test_generation_picks_the_tokens_of_eager_attention(lengths, layout):
    (flash, eager), inputs = language_models(), batch(lengths, "left")
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with Calls() as calls:
        got = flash.eval().generate(**on_npu(inputs), **options)
    expected = eager.eval().generate(**inputs, **options)
    assert calls.seen == {f"npu_fusion_attention {layout}": 10}
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 0.01


def test_checkpointing_recomputes_the_same_attention_dropout():
    (plain, _), inputs = language_models(attention_dropout=0.4), on_npu(batch([9, 5]))
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable()
    losses = []
    for model, seed in (plain, 1), (checkpointed, 1), (copy.deepcopy(plain), 2):
        torch.manual_seed(seed)
        losses.append(model.train()(**inputs, labels=inputs["input_ids"], use_cache=False).loss)
        losses[-1].backward()
    assert losses[0] == losses[1] != losses[2]
    assert error(gradients(checkpointed), gradients(plain)) < 1e-3


def test_transformers_drops_the_sliding_window_on_an_npu():
    """A fault of the client's, which a real chip shows too: its wrapper never passes the window to the operator."""
    (flash, windowed), inputs = language_models("mistral", sliding_window=3), batch([12])
    _, unlimited = language_models("mistral", sliding_window=None)
    unlimited.load_state_dict(windowed.state_dict())
    got = flash(**on_npu(inputs)).logits
    assert error(got, unlimited(**inputs).logits) < 0.01
    assert error(got, windowed(**inputs).logits) > 0.1


def same_as_on_the_cpu(reference, model, inputs):
    """Runs both forward and backward, and gives the fused operators that the second called."""
    halves = {name: each.half() if each.is_floating_point() else each for name, each in inputs.items()}
    expected = reference(**inputs).sample
    expected.backward(incoming := torch.randn_like(expected))
    with Calls() as calls:
        got = model(**on_npu(halves)).sample
        got.backward(incoming.half().npu())
    assert error(got, expected) < 0.01
    assert error(gradients(model), gradients(reference)) < 0.02
    return set(calls.seen)


def with_torchs_own_layers(model):
    """A copy for the CPU. Seeing torch_npu, diffusers' RMSNorm and GEGLU call it whatever their tensors' device."""
    from diffusers.models.activations import GEGLU
    from diffusers.models.normalization import RMSNorm

    class Gate(torch.nn.Module):
        def forward(self, x):
            value, gate = x.chunk(2, -1)
            return value * torch.nn.functional.gelu(gate, approximate="tanh")  # diffusers asks the npu for this form

    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, GEGLU):
            model.set_submodule(name, torch.nn.Sequential(layer.proj, Gate()))
        elif isinstance(layer, RMSNorm):
            model.set_submodule(name, norm := torch.nn.RMSNorm(layer.dim, layer.eps))
            norm.weight = layer.weight
    return model


def test_a_unet_through_the_npu_attention_processor():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    reference = with_torchs_own_layers(model)
    model.to("npu", torch.float16).enable_npu_flash_attention()
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 500])}
    inputs |= {
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "encoder_attention_mask": batch([5, 2])["attention_mask"],
    }
    assert same_as_on_the_cpu(reference, model, inputs) >= {"npu_fusion_attention BNSD", "npu_geglu"}


def test_a_diffusion_transformer_through_the_npu_attention_backend():
    from diffusers import QwenImageTransformer2DModel
    from diffusers.models.attention_dispatch import attention_backend

    class Model(torch.nn.Module):
        def __init__(self, inner, backend):
            super().__init__()
            self.inner, self.backend = inner, backend

        def forward(self, **inputs):
            with attention_backend(self.backend):
                return self.inner(**inputs, img_shapes=[(1, 3, 3)] * 2)

    sizes = {"in_channels": 16, "out_channels": 4, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    model = QwenImageTransformer2DModel(**sizes, joint_attention_dim=16, axes_dims_rope=(8, 4, 4))
    reference = Model(with_torchs_own_layers(model), "native")
    inputs = {"hidden_states": torch.randn(2, 9, 16), "timestep": torch.tensor([0.25, 0.5])}
    inputs |= {"encoder_hidden_states": torch.randn(2, 5, 16)}
    inputs |= {"encoder_hidden_states_mask": batch([5, 2])["attention_mask"].bool()}
    seen = same_as_on_the_cpu(reference, Model(model.to("npu", torch.float16), "_native_npu"), inputs)
    assert seen >= {"npu_fusion_attention BSND", "npu_rms_norm"}
