"""An unpadded call against the stock model: its loss, its gradients and all that it returns."""

import copy
import pickle
import random
from string import ascii_lowercase, ascii_uppercase

import accelerate
import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.hf import token_scores
from logitless.hf.backbone import synthetic, unpad
from logitless.ops.layers.attention.sequences import Sequences
from tests.hf import tiny
from tests.hf.backbone.batches import SHARED, SHARED_COMPUTED, assert_unpadded, packed, padded, twins

MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 4.0}


@pytest.fixture(scope="module")
def llama():
    return twins()


def random_batch(seed):
    """Rows of two letters, so that many share a prefix, with padding anywhere and some labels ignored."""
    chance = random.Random(seed)
    width, rows = chance.randint(3, 14), ["abbaabbabaabab"]
    for _ in range(chance.randint(1, 6)):
        row = chance.choice(rows)[: chance.randint(0, width)] + "".join(chance.choices("ab", k=width))
        row = "." * chance.choice([0, 0, 0, 1, 3]) + row[: chance.randint(0, width)]
        rows.append("".join("." if chance.random() < 0.04 else letter for letter in row))
    rows = [row.ljust(width, ".")[:width] for row in [*rows, "a"]]
    batch = padded(*chance.sample(rows, len(rows)))
    generator = torch.Generator().manual_seed(seed)
    other = torch.randint(tiny.VOCAB, batch["labels"].shape, generator=generator)
    ignored = (batch["labels"] == -100) | ((other % 4 == 0) & (torch.arange(width) != 1))
    batch["labels"] = other.masked_fill(ignored, -100)  # Rows that share a token need not share its target.
    if chance.random() < 0.5:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    elif any("." in row.strip(".") for row in rows):
        batch["position_ids"] = torch.arange(width)[None]
    return batch


@pytest.mark.parametrize("seed", range(30))
def test_any_masks_prefixes_and_labels_give_the_stock_step(llama, seed):
    assert_unpadded(*llama, random_batch(seed))


def test_a_leak_between_rows_would_be_seen(monkeypatch):
    models = twins()
    assert_unpadded(*models, padded("abcd", "efg."))
    one_row = Sequences([7], [7], None, torch.device("cpu"))
    monkeypatch.setattr(Sequences, "on", lambda *_: one_row)
    with pytest.raises(AssertionError, match="not close"):
        assert_unpadded(*models, padded("abcd", "efg."))


@pytest.mark.parametrize(
    ("rows", "computed"),
    [
        (SHARED, SHARED_COMPUTED),
        (("abcdexy", "abcdeyz", "abcdezx"), 11),
        (("abcdefg", "abcd..."), 7),
        (("abcdefg", "abcdefg"), 7),
        (("...", "a..", "...", "..b", "cde"), 5),
        (("abc..", "de..."), 6),
    ],
    ids=["two depths", "three targets after a prompt", "a prefix", "identical", "empty and tiny", "all padded"],
)
def test_each_real_token_is_computed_once(llama, rows, computed):
    assert_unpadded(*llama, padded(*rows), computed)


def test_the_layers_really_get_one_short_row(llama):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.embedding.default and len(args[0]) == tiny.VOCAB:
                shapes.append(args[1].shape)
            return func(*args, **(kwargs or {}))

    shapes = []
    with Shapes():
        llama[1](**padded())
    assert shapes == [(1, SHARED_COMPUTED)]


def test_a_batch_without_a_real_token_gives_zero_gradients_to_every_weight(llama):
    inputs = {**padded("...", "..."), "num_items_in_batch": 5}
    (want, stock), (got, gradients) = (tiny.step(model, inputs) for model in llama[:2])
    assert got.loss == want.loss == 0
    assert gradients.keys() == stock.keys() and not any(each.any() for each in gradients.values())


@pytest.mark.parametrize(
    ("rows", "computed"),
    [(["abc de"], 5), (["abcde abcx f abcde"], 7), (["abc defg", "abcde hi"], 11), (["abcde . . . ."], 6)],
    ids=["plain", "shared", "two rows", "padding at position 0"],
)
def test_packed_rows(llama, rows, computed):
    assert_unpadded(*llama, packed(*rows), computed)


def test_positions_that_only_look_packed(llama):
    inputs = padded("abcde..", "abcdefg", "..abcde")
    real = inputs["attention_mask"]
    assert_unpadded(*llama, {**inputs, "position_ids": (real.cumsum(1) - 1) * real}, 7)
    assert_unpadded(*llama, {**inputs, "position_ids": torch.arange(40, 47)[None]}, 12)


@pytest.mark.parametrize("mask", [True, False])
def test_a_batch_with_nothing_to_skip_takes_the_stock_path_unexamined(monkeypatch, mask):
    stock, patched, report = twins()
    monkeypatch.setattr(unpad, "probe", lambda *_: pytest.fail("the model was probed"))
    inputs = padded("abcdefghij", "aklmnopqrs")
    tiny.assert_same_step(stock, patched, inputs if mask else {**inputs, "attention_mask": None})
    assert (report.tokens_given, report.tokens_computed, report.unpadded_calls, report.padded_calls) == (20, 20, 0, {})


@pytest.mark.parametrize("common", range(17))
def test_full_rows_are_unpadded_once_that_saves_an_eighth_of_their_tokens(llama, common):
    stock, patched, report = llama
    before = report.tokens_computed
    rows = (ascii_uppercase[:common] + ascii_lowercase[at + common : at + 16] for at in range(4))
    tiny.assert_same_step(stock, patched, padded(*rows))
    assert report.tokens_computed - before == (64 - 3 * common if 3 * common >= 8 else 64)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("gpt_oss", {**MIXTURE, "sliding_window": 8}),
        ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "n_positions": 14}),
        ("opt", {"dropout": 0.0, "ffn_dim": 16, "enable_bias": False, "word_embed_proj_dim": 32}),
    ],
    ids=["eager", "window", "some layers' window", "soft-cap", "sinks", "learned positions", "counted positions"],
)
def test_kinds_of_attention_and_positions(family, changes):
    assert_unpadded(*twins(family=family, **changes), computed=SHARED_COMPUTED)


@pytest.mark.parametrize("rope", [LONG_ROPE, {"rope_type": "dynamic", "factor": 4.0}], ids=["long", "dynamic"])
def test_rope_that_depends_on_the_length_goes_by_the_batch_s_width(rope):
    limit = {"original_max_position_embeddings": 10} if rope is LONG_ROPE else {}
    models = twins(max_position_embeddings=10, rope_parameters={"rope_theta": 100.0, **rope, **limit})
    assert_unpadded(*models, padded("abcdefgh", "ijklmno."), 15)  # Only the flat row is past the limit.
    assert_unpadded(*models, padded("abcdefgh......", "ijklmno......."), 16)  # Only the padding is.


def test_a_router_s_loss_leaves_out_padding_and_counts_a_shared_token_for_each_row():
    stock, patched, report = twins(family="mixtral", **MIXTURE, output_router_logits=True)
    for inputs in (padded("abc........", "defghijklmn"), padded()):
        got, want = assert_unpadded(stock, patched, report, inputs), stock(**inputs)
        torch.testing.assert_close(got.aux_loss, want.aux_loss)
        real = inputs["attention_mask"].flatten().bool()
        torch.testing.assert_close(got.router_logits[1][real], want.router_logits[1][real])


def test_hidden_states_have_the_caller_s_shape_and_zeros_for_padding(llama):
    inputs = {**padded(), "output_hidden_states": True}
    with torch.no_grad():
        got, want = llama[1](**inputs), llama[0](**inputs)
    real = inputs["attention_mask"][..., None]
    torch.testing.assert_close(got.hidden_states, tuple(each * real for each in want.hidden_states))
    output = llama[1](**inputs)  # With gradients, they must lie between the embeddings and the loss.
    assert torch.autograd.grad(output.loss, output.hidden_states[1])[0].any()


def test_scores(llama):
    stock, patched, report = llama
    inputs, before = padded(), report.tokens_computed
    labels = inputs["labels"][:, 1:]
    want = stock(**inputs).logits[:, :-1].log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    torch.testing.assert_close(token_scores(patched, **inputs).log_probs, want * (labels != -100))
    assert report.tokens_computed - before == SHARED_COMPUTED


def test_arguments_by_position_a_tuple_and_shifted_labels(llama):
    stock, patched, report = llama
    inputs, before = padded(), report.unpadded_calls
    ids, mask, labels = inputs.values()
    loss = patched(ids, mask.bool(), shift_labels=tiny.shifted(labels), return_dict=False)[0]
    torch.testing.assert_close(loss, stock(**inputs).loss)
    assert report.unpadded_calls == before + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_each_call_with_its_own_plan(reentrant):
    stock, patched, report = twins(lambda model: model.gradient_checkpointing_enable({"use_reentrant": reentrant}))
    for model in (stock, patched):
        losses = [model(**inputs).loss for inputs in (padded(), packed("abc abde"), padded("abc", "def"))]
        sum(losses).backward()
    got, want = ({name: each.grad for name, each in model.named_parameters()} for model in (patched, stock))
    assert tiny.largest_error(got, want)[0] < 2e-5
    assert report.unpadded_calls == 2


def lora(**settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", **settings)


@pytest.mark.parametrize(
    ("adapter", "computed"),
    [
        (lora(), SHARED_COMPUTED),
        (lora(use_dora=True, modules_to_save=["embed_tokens"]), SHARED_COMPUTED),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), 46 + 5 * 3),
        (lora(trainable_token_indices=[97, 98]), SHARED_COMPUTED),
    ],
    ids=["LoRA", "DoRA", "prompt tuning", "trainable tokens"],
)
def test_adapters(adapter, computed):
    inputs = padded(*(row.strip(".").ljust(len(row), ".") for row in SHARED))
    assert_unpadded(*twins(lambda model: peft.get_peft_model(model, copy.deepcopy(adapter))), inputs, computed)


def test_trainable_tokens_in_a_table_that_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(synthetic, "_LARGE", 2**8)
    monkeypatch.setattr(synthetic, "_MOST", 2**8)
    adapter = lora(trainable_token_indices=[97, 98])
    assert_unpadded(
        *twins(lambda model: peft.get_peft_model(model, copy.deepcopy(adapter))), padded(*SHARED), SHARED_COMPUTED
    )


def test_a_model_whose_weights_are_offloaded():
    stock, patched, report = twins()
    accelerate.cpu_offload(patched, torch.device("cpu"))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(patched(**padded()).loss, stock(**padded()).loss)
    assert report.unpadded_calls == 2, report.padded_calls


def test_a_4_bit_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model(hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock, patched = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings).train()
        for _ in range(2)
    )
    assert_unpadded(stock, patched, logitless.patch(patched), computed=SHARED_COMPUTED)


def test_attention_dropout_is_applied_and_repeated_by_checkpointing():
    _, patched, report = twins(attention_dropout=0.5)
    output, gradients = tiny.step(patched, padded())
    assert patched(**padded()).loss != output.loss
    patched.gradient_checkpointing_enable()
    assert tiny.largest_error(tiny.step(patched, padded())[1], gradients)[0] < 1e-6
    assert patched.eval()(**padded()).loss == patched(**padded()).loss
    assert report.unpadded_calls == 5


def test_a_default_trainer_gains_although_the_config_asks_for_a_cache(tmp_path):
    stock, patched, report = twins(use_cache=True)
    assert_unpadded(stock, patched, report, computed=SHARED_COMPUTED)
    rows = [dict(zip(padded(), row, strict=True)) for row in zip(*padded().values(), strict=True)]
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "save_strategy": "no"}
    for model in (stock, patched):
        model.zero_grad()
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **settings)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    torch.testing.assert_close(patched.state_dict(), stock.state_dict())
    assert report.tokens_computed == 2 * SHARED_COMPUTED


def test_the_config_generation_and_copies_are_untouched():
    stock, patched, report = twins()
    assert_unpadded(stock, patched, report)
    assert patched.config.to_dict() == stock.config.to_dict() and patched.config._attn_implementation == "sdpa"
    prompts = padded("..abc", "abcde")
    del prompts["labels"]
    assert torch.equal(*(model.generate(**prompts, max_new_tokens=3, pad_token_id=0) for model in (stock, patched)))
    for clone in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_unpadded(stock, clone, vars(clone)["_logitless"].report)
    logitless.unpatch(patched)
    assert "forward" not in vars(patched.model)


@pytest.mark.parametrize(
    ("options", "unpads"),
    [({}, True), ({"unpad": False}, False), ({"layers": False}, False), ({"layers": False, "unpad": True}, True)],
    ids=str,
)
def test_the_option_and_the_report(options, unpads):
    model = tiny.model()
    report = logitless.patch(model, **options)
    model(**padded())
    assert (report.tokens_given, report.tokens_computed) == (70, SHARED_COMPUTED if unpads else 70)
    assert ("unpad    computed 31 of 70 tokens" if unpads else "unpad    off") in str(report)


def test_bad_options():
    with pytest.raises(TypeError, match="unpad must be True, False or None, not 'yes'"):
        logitless.patch(tiny.model(), unpad="yes")
    with pytest.raises(ValueError, match="head=False"):
        logitless.patch(tiny.model(), head=False, unpad=True)
