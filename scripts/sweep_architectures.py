"""Patch a small model of every causal LM and vision-language architecture, and compare a step with the stock one.

Exits with 1 if any is wrong or crashes. With --write, the findings replace docs/architectures.md.
"""

import argparse
import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from small_configs import VOCAB, candidates
from transformers.models.auto import modeling_auto

from logitless import patch

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "vision": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
MOST_WEIGHTS = 60_000_000
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 2e-4
HANG_SECONDS = 180
MEANINGS = {
    "fused": "Fused; the loss and every gradient match",
    "probed": "The probe accepts it, but no small stock model could be made to train, so nothing was compared",
    "stock": "The head stays stock, with the reason in the report",
    "not built": "Not tried: the default config does not build here",
    "wrong": "Wrong",
    "crashed": "Crashed",
}
# A report's reason is for one model, and may quote an exception. The page groups models, by the first match here.
PLAIN_REASONS = {
    "cannot be probed.*pixel_values": "Its forward needs an image, and the probe has none",
    "cannot be probed": "Its forward fails on the probe's synthetic inputs",
    "its loss function is": "Its loss is not the causal one",
    "computes its loss itself": "It computes its loss itself, and not through `loss_function`",
    "the head is a": "Its head is not a plain `nn.Linear`",
    "no output embeddings": "It has no LM head of its own; patch the part that has one",
    "no attention that goes through": "It has no attention layer that takes the call's keywords",
    "attention depends on a tensor": "Its attention is sparse or has a position bias",
    "attention gets a mask|attention mask depends": "It builds an attention mask of its own",
    "attention is in chunks": "Its attention is chunked",
    "does not pass its keywords": "Its forward does not pass keywords on to its backbone",
    "hidden states would differ": "A flat row would change its results, as with recurrent layers or its own positions",
    "not told which experts": "Every expert takes every token",
    "it also has|not stacked as|not gated MLPs": "Its experts have none of the [known forms](experts.md#which-experts)",
}


Batch = dict[str, torch.Tensor]
Step = tuple[float, dict[str, torch.Tensor]]


class Finding(NamedTuple):
    status: str
    detail: str = ""
    layers: tuple[str, ...] = ()
    """The kinds of swapped layers that ran."""
    padded: str | None = None
    """Why the padded batch with shared prompts was computed whole. Empty if it was unpadded, None if not fused."""
    experts: str = ""
    """Why its experts stayed stock, if it has any that did."""


def token_ids(rows: int) -> torch.Tensor:
    return torch.randint(8, VOCAB - 8, (rows, 16), generator=torch.Generator().manual_seed(0))


def plain_batch() -> Batch:
    ids = token_ids(2)
    labels, mask = ids.clone(), torch.ones_like(ids)
    labels[0, :5] = -100
    mask[1, -2:] = 0  # These keep their labels, which shows a forward that drops masked positions.
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def padded_batch() -> Batch:
    """Padding on either side, and prompts that are shared at two depths, one of them longer than a window."""
    ids, mask = token_ids(4), torch.ones(4, 16, dtype=torch.int64)
    ids[2, :10], ids[3, :4] = ids[0, :10], ids[0, :4]
    mask[1, :3] = mask[1, -4:] = mask[2, -2:] = mask[3, -7:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[1, 3] = -100  # It would be predicted from padding.
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def step(model: Any, batch: Batch) -> Step:
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def padded_step(model: Any) -> Step:
    """Take the step without dropout, whose masks follow the batch's shape."""
    holders = [each for module in model.modules() for each in (module, getattr(module, "config", module))]
    with contextlib.ExitStack() as stack:
        for holder in holders:
            for name, value in vars(holder).items():
                if isinstance(value, float) and value and re.search("^p$|drop|jitter", name):
                    stack.callback(vars(holder).update, {name: value})
                    vars(holder)[name] = 0.0
        return step(model, padded_batch())


def difference(step: Step, stock: Step) -> str | None:
    (loss, got), (want_loss, want) = step, stock
    if got.keys() != want.keys():
        return f"only one side has a gradient for {sorted(got.keys() ^ want.keys())}"
    floor = 1e-2 * max(each.norm() for each in want.values())
    errors = torch.stack([(got[name] - each).norm() / max(each.norm(), floor) for name, each in want.items()])
    if not (abs(loss / want_loss - 1) < LOSS_TOLERANCE and errors.max() < GRADIENT_TOLERANCE):
        return f"loss {loss} against {want_loss}, gradients off by {errors.max():.1e}"
    return None


def small_model(auto: Any, model_type: str) -> Any:
    """The first small model that trains unpatched, or None."""
    for make_config in candidates(model_type):
        try:
            with torch.device("meta"):
                if auto.from_config(make_config()).num_parameters() > MOST_WEIGHTS:
                    continue
            model = auto.from_config(make_config(), dtype=torch.float32).train()
            if model.get_output_embeddings() is not None:
                for parameter in model.get_output_embeddings().parameters():
                    torch.nn.init.normal_(parameter, std=0.25)  # Logits large enough for a soft-cap to matter.
            if all(gradient.isfinite().all() for gradient in step(model, plain_batch())[1].values()):
                return model
        except Exception as error:
            print(f"{model_type}: a small config failed: {error!r}"[:200], file=sys.stderr)
    return None


def probe_only(auto: Any, model_type: str) -> Finding:
    """The probe reads no weights, so it also runs on a full-sized model that has none."""
    try:
        with torch.device("meta"):
            model = auto.from_config(transformers.CONFIG_MAPPING[model_type]())
    except Exception as error:
        return Finding("not built", type(error).__name__)
    report = patch(model)
    return Finding("probed") if report.fused else Finding("stock", report.head)


def examine(auto: Any, model_type: str) -> Finding:
    torch.manual_seed(0)
    model = small_model(auto, model_type)
    if model is None:
        return probe_only(auto, model_type)
    want, want_padded = step(model, plain_batch()), padded_step(model)
    report = patch(model)
    if wrong := difference(step(model, plain_batch()), want):
        return Finding("wrong", wrong)
    layers = tuple(report.layer_calls)
    if report.fused_calls != 1:
        return Finding("stock", next(iter(report.fallbacks), report.head), layers)
    report.padded_calls.clear()
    if wrong := difference(padded_step(model), want_padded):
        return Finding("wrong", f"on the padded batch, {wrong}")
    padded = "" if report.tokens_computed < report.tokens_given else next(iter(report.padded_calls))
    left = [*report.stock_layers, *report.layer_fallbacks]
    experts = next((each.partition(": ")[2] for each in left if re.match(r"\w*[Ee]xperts: ", each)), "")
    return Finding("fused", layers=layers, padded=" ".join(padded.split()), experts=" ".join(experts.split()))


def in_own_process(auto: Any, model_type: str) -> Finding:
    """A model that exhausts memory or hangs must not end the sweep."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        try:
            sender.send(examine(auto, model_type))
        except Exception as error:
            sender.send(Finding("crashed", repr(error)))
        os._exit(0)

    process = context.Process(target=work)
    process.start()
    multiprocessing.connection.wait([receiver, process.sentinel], HANG_SECONDS)
    finding = receiver.recv() if receiver.poll() else Finding("crashed", f"no answer, exit code {process.exitcode}")
    process.kill()
    process.join()
    return finding


def plain(reason: str) -> str:
    matches = (text for pattern, text in PLAIN_REASONS.items() if re.search(pattern, reason, re.DOTALL))
    return next(matches, reason[:1].upper() + reason[1:])


def reasons(title: str, found: dict[tuple[str, str], str]) -> list[str]:
    groups = collections.defaultdict(list)
    for (kind, name), reason in found.items():
        groups[plain(reason)].append(name if kind == "causal" else f"{name} (vision)")
    rows = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(groups.items())]
    return ["", f"## {title}", "", "| Reason | Architectures |", "|---|---|", *rows] if rows else []


def listing(title: str, found: list[tuple[str, str]]) -> list[str]:
    lines = ["", f"## {title}"]
    for wanted, label in [("causal", "Causal LMs"), ("vision", "Vision-language models")]:
        if names := [name for kind, name in found if kind == wanted]:
            lines += ["", textwrap.fill(f"{label}: {', '.join(names)}.", 120, break_on_hyphens=False)]
    return lines


def page(findings: dict[tuple[str, str], Finding]) -> str:
    counts = collections.Counter((kind, finding.status) for (kind, _), finding in findings.items())
    lines = [
        "# Architectures",
        "",
        f"`make architectures` writes this page. It last ran with transformers {transformers.__version__} and torch"
        f" {torch.__version__}, on a CPU in fp32.",
        "To find a model, search for the `model_type` of its config. `print(logitless.patch(model))` has the details.",
        "",
        "`patch` has no table of models: it [probes each one](patch.md#how-it-works). The sweep shrinks each default",
        "config, sets soft-caps and logit scales to values that matter, and compares one training step on text alone",
        f"with the stock model's: the loss to {LOSS_TOLERANCE:g} and each gradient to {GRADIENT_TOLERANCE:g}.",
        "Each fused model then takes a second step, without dropout, on a batch with padding on both sides and prompts",
        "that are shared at two depths. That must match too, whether or not the model is [unpadded](unpad.md).",
        "",
        "| Outcome | Causal LMs | Vision-language models |",
        "|---|---|---|",
        *(f"| {text} | {counts['causal', status]} | {counts['vision', status]} |" for status, text in MEANINGS.items()),
    ]
    unpadded = collections.Counter(kind for (kind, _), finding in findings.items() if finding.padded == "")
    lines.append(f"| Fused, and also unpadded | {unpadded['causal']} | {unpadded['vision']} |")
    ran = collections.Counter((kind, layer) for (kind, _), finding in findings.items() for layer in finding.layers)
    lines += ["", "| [Swapped layers](layers.md) that ran in those steps | Causal LMs | Vision-language models |"]
    lines += ["|---|---|---|"]
    for layer in sorted({layer for _, layer in ran}):
        lines.append(f"| `{layer}` | {ran['causal', layer]} | {ran['vision', layer]} |")
    for status, title in [("stock", "Stock head"), ("wrong", "Wrong"), ("crashed", "Crashed")]:
        lines += reasons(title, {key: each.detail for key, each in findings.items() if each.status == status})
    lines += reasons("Fused but not unpadded", {key: each.padded for key, each in findings.items() if each.padded})
    lines += listing("Fused experts", [key for key, each in findings.items() if "experts" in each.layers])
    lines += reasons("Some or all experts stock", {key: each.experts for key, each in findings.items() if each.experts})
    for status, title in [("fused", "Fused"), ("probed", "Accepted but not compared"), ("not built", "Not tried")]:
        lines += listing(title, [key for key, each in findings.items() if each.status == status])
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="all by default")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.model_types).difference(*(names for _, names in KINDS.values())):
        parser.error(f"unknown model types: {', '.join(sorted(unknown))}")
    if options.write and options.model_types:
        parser.error("--write needs the whole sweep")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    findings = {}
    for kind, (auto, names) in KINDS.items():
        for name in names:
            if name in (options.model_types or names):
                finding = findings[kind, name] = in_own_process(auto, name)
                padded = {None: "", "": "unpadded"}.get(finding.padded, f"padded, as {finding.padded}")
                detail = " ".join(finding.detail.split()) or padded
                print(f"{kind:7}{name:28}{finding.status:10}{detail}", flush=True)
    counts = collections.Counter(finding.status for finding in findings.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    if options.write:
        (Path(__file__).parents[1] / "docs/architectures.md").write_text(page(findings))
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
