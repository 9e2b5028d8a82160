"""GRPO in a plain loop, with `token_scores` and `logitless.losses`: reward SmolLM2-135M for writing digits."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitless
from logitless import losses, token_scores

PROMPT, SAMPLES, NEW_TOKENS, STEPS = "The answer is", 8, 8, 8


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)
    report = logitless.patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    prompt = tokenizer([PROMPT] * SAMPLES, return_tensors="pt").to(device)
    start, end = prompt.input_ids.shape[1], tokenizer.eos_token_id

    for step in range(1, STEPS + 1):
        ids = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=end)
        texts = tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
        rewards = torch.tensor([[reward(text) for text in texts]], device=device)

        # Only the completions count, each up to and including its first end token.
        labels = ids.masked_fill((ids == end).cumsum(1) - (ids == end).long() > 0, -100)
        labels[:, :start] = -100
        scores = token_scores(model, input_ids=ids, labels=labels, outputs=["entropy"])
        losses.grpo(scores.log_probs, losses.group_advantages(rewards), scores.mask, variant="dapo").backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: reward {rewards.mean():.2f}, entropy {scores.entropy.sum() / scores.mask.sum():.2f}")
    print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
