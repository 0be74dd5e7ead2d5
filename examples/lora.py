"""LoRA in bfloat16 with transformers' Trainer, which finds the npu by itself: NPU_SOC=ascend950 python lora.py"""

from __future__ import annotations

import os
import tempfile
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["An Ascend chip has cube cores for matrices.", "Its vector cores work through a unified buffer."]


def train(folder: str | os.PathLike[str], **options: Any) -> Trainer:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    rows = tokenizer(TEXTS, padding=True)
    data = [
        {"input_ids": ids, "attention_mask": mask, "labels": [i if m else -100 for i, m in zip(ids, mask, strict=True)]}
        for ids, mask in zip(rows["input_ids"], rows["attention_mask"], strict=True)
    ]
    arguments = TrainingArguments(
        os.fspath(folder), max_steps=4, learning_rate=3e-3, logging_steps=1, save_steps=4, report_to=[], **options
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("Trained on", next(train(scratch, bf16=True).model.parameters()).device)
