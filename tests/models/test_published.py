"""Published models, run as a user would run them on the chip in NPU_SOC. They are downloaded on first use."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import npu_emu

CHAT, RESNET, GPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50", "distilbert/distilgpt2"
DTYPES = [
    pytest.param(torch.float32, marks=pytest.mark.per_chip),
    pytest.param(torch.float16, marks=pytest.mark.sweep),
    pytest.param(torch.bfloat16, marks=pytest.mark.sweep),
]
pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def no_alarm(fresh_chip, dtype):
    if dtype == torch.bfloat16 and npu_emu.current_soc().name == "ascend310b":
        pytest.skip("this chip's documents exclude bfloat16 from kernels that the models need")
    with npu_emu.record() as findings:
        yield
    assert [str(each) for each in findings if each.kind in ("error", "gap", "race", "fallback")] == []


def test_a_chat_model_generates_the_cpus_tokens(dtype):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(CHAT),
        AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32),
    )
    chats = [
        [{"role": "user", "content": text}]
        for text in ("What is the capital of France?", "Count from one to five, in words.")
    ]
    tokenizer.padding_side = "left"
    prompt = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=10, do_sample=False)
    tokens = model.to("npu", dtype).generate(**prompt.to("npu"), max_new_tokens=10, do_sample=False)
    assert tokens.is_npu and "Paris" in tokenizer.decode(tokens[0])
    assert dtype != torch.float32 or tokens.tolist() == expected.tolist()


@torch.no_grad()
def test_resnet_gives_the_cpus_logits(dtype):
    model = AutoModelForImageClassification.from_pretrained(RESNET)
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), 224, mode="bilinear")
    expected, on_chip = model(image).logits, copy.deepcopy(model).to("npu", dtype)
    # HF32 keeps about as many bits as float16.
    tolerance = 0.5 if dtype == torch.bfloat16 else 0.1
    torch.testing.assert_close(on_chip(image.to("npu", dtype)).logits.float().cpu(), expected, rtol=0, atol=tolerance)
    if dtype == torch.float32:
        torch.npu.conv.allow_hf32 = False
        torch.testing.assert_close(on_chip(image.npu()).logits.cpu(), expected)


def test_a_language_model_trains_to_a_falling_loss(dtype):
    model = AutoModelForCausalLM.from_pretrained(GPT, dtype=dtype).to("npu").train()
    batch = AutoTokenizer.from_pretrained(GPT)(
        ["The emulator computes real values on an ordinary computer."], return_tensors="pt"
    ).to("npu")
    # In pure float16, Adam's second moment underflows on any device, and only a large eps keeps the steps small.
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, eps=1e-2 if dtype == torch.float16 else 1e-8)
    losses = []
    for _ in range(4):
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
