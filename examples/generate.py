"""A chat model on an Ascend NPU. Nothing here knows about the emulator: run it with NPU_SOC set."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to("npu")

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to("npu")
tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

used, total = torch.npu.max_memory_allocated(), torch.npu.get_device_properties().total_memory
print(f"{torch.npu.get_device_name()} ({used / 2**30:.2f} of {total / 2**30:.2f} GiB): {answer}")
