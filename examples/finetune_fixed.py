"""finetune.py with the three lines changed that `npu-emu check` points to. It passes on all four chips."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

MODEL, DEVICE = "distilbert/distilgpt2", "npu"
REVIEWS = {
    "The battery lasts all week. I love it.": 1.0,
    "It broke after two days.": -1.0,
    "Fast delivery and a perfect fit.": 1.0,
    "The screen is dim and the speaker crackles.": -1.0,
    "It does the job, nothing more.": 0.0,
    "The best purchase that I have made this year!": 1.0,
    "A waste of money.": -1.0,
    "Fine for the price.": 0.5,
}


class Scorer(torch.nn.Module):
    """Pools the tokens with attention, from a learned query to keys that carry rotary positions."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(MODEL).requires_grad_(False)
        self.backbone.h[-1].requires_grad_(True)
        width = self.backbone.config.hidden_size
        self.norm, self.head = torch.nn.LayerNorm(width), torch.nn.Linear(width, 1)
        self.query = torch.nn.Parameter(torch.zeros(width))
        angles = torch.outer(torch.arange(64.0), 10000 ** -torch.linspace(0, 1, width // 2))
        self.register_buffer("rotations", torch.polar(torch.ones_like(angles), angles))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        hidden = self.norm(self.backbone(input_ids, attention_mask=attention_mask).last_hidden_state)
        cos, sin = torch.view_as_real(self.rotations)[positions].unbind(-1)
        left, right = hidden.chunk(2, -1)
        keys = torch.cat([left * cos - right * sin, left * sin + right * cos], -1)
        weights = (keys @ self.query).masked_fill(attention_mask == 0, -1e4).softmax(1)
        return self.head((weights[..., None] * hidden).sum(1)).squeeze(1)


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
data = tokenizer(list(REVIEWS), padding=True, return_tensors="pt").to(DEVICE)
scores = torch.tensor(list(REVIEWS.values()), device=DEVICE)
model = Scorer().to(DEVICE).train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)
shuffler = torch.Generator(DEVICE).manual_seed(0)

for epoch in range(3):
    total = 0.0
    for batch in torch.randperm(len(scores), generator=shuffler, device=DEVICE).split(4):
        predicted = model(data["input_ids"][batch], data["attention_mask"][batch])
        loss = F.smooth_l1_loss(predicted, scores[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    print(f"epoch {epoch}: loss {total:.3f}")
