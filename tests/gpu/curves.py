"""A short run of training on real text, whose bytes are its tokens."""

import argparse
import inspect

import torch


def curve(model, steps=200):
    """Return the mean loss of every ten steps."""
    source = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore")), device="cuda")
    starts = torch.randint(len(source) - 128, (steps, 8, 1), generator=torch.Generator().manual_seed(0))
    optimiser, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-4), []
    for ids in source[starts.cuda() + torch.arange(128, device="cuda")]:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 10).mean(1)
