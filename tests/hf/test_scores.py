"""Per-token scores from a patched model, against those worked out from its stock twin's logits."""

import copy

import peft
import pytest
import torch

import logitless
from logitless import token_scores
from logitless.hf import FallbackWarning, UnsupportedModelError
from tests.hf import tiny
from tests.hf.models import Aligned, gradients, some_ids

OUTPUTS = ("entropy", "logsumexp", "mean_logits", "log_sum_sq_probs", "predicted", "is_top1")
DIFFERENTIABLE = ("log_probs", "entropy", "logsumexp", "mean_logits", "score_log_probs")


def from_logits(model, input_ids, labels, temperature=1.0, score_ids=None, support_ids=None):
    logits = model(input_ids=input_ids).logits[:, -labels.shape[1] : -1].double() / temperature
    labels, every = labels[:, 1:], logits.log_softmax(-1)
    normalised = every
    if support_ids is not None:
        support = logits.gather(-1, support_ids[:, 1:].clamp(min=0)).masked_fill(support_ids[:, 1:] < 0, -torch.inf)
        normalised = logits - support.logsumexp(-1, keepdim=True)
    found = {
        "log_probs": normalised.gather(-1, labels.clamp(min=0)[..., None])[..., 0],
        "entropy": -(every.exp() * every).sum(-1),
        "logsumexp": logits.logsumexp(-1),
        "mean_logits": logits.mean(-1),
        "log_sum_sq_probs": (2 * every).logsumexp(-1),
        "predicted": logits.argmax(-1),
        "is_top1": logits.argmax(-1) == labels,
    }
    mask = labels != -100
    found = {name: each * mask for name, each in found.items()}
    if score_ids is not None:
        ids = score_ids[:, 1:]
        found["score_log_probs"] = normalised.gather(-1, ids.clamp(min=0)) * (ids >= 0) * mask[..., None]
    return {**found, "mask": mask}


def assert_same_scores(stock, patched, used=DIFFERENTIABLE, **options):
    inputs = tiny.batch()
    options = {"temperature": 0.7, "score_ids": some_ids(inputs["labels"]), **options}
    want, got = from_logits(stock, **inputs, **options), token_scores(patched, **inputs, outputs=OUTPUTS, **options)
    assert got.keys() == want.keys()
    torch.testing.assert_close(dict(got), want, check_dtype=False, rtol=1e-5, atol=1e-5)
    error, name = tiny.largest_error(gradients(patched, got, used), gradients(stock, want, used))
    assert error < 2e-5, f"the gradient of {name} is off by {error:.1e}"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
    ],
    ids=["untied", "tied", "bias", "soft-cap", "scale"],
)
def test_scores_and_gradients(family, changes):
    stock, patched, report = tiny.twins(family, **changes)
    assert_same_scores(stock, patched)
    assert report.fused_calls == 1


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_any_one_score_passes_the_hooks_on_the_link(name):
    """Engines gather the head's weight in such a hook."""
    stock, patched, _ = tiny.twins()
    passed = []

    def watch(module, args, output):
        output.register_hook(passed.append)

    watch = type(watch)(watch.__code__, {"__name__": "deepspeed.stand_in"}, closure=watch.__closure__)
    patched.lm_head.register_forward_hook(watch)
    assert_same_scores(stock, patched, used=[name])
    assert [each.shape for each in passed] == [(tiny.BATCH, tiny.LENGTH, 1)]


def test_normalising_over_a_support():
    stock, patched, _ = tiny.twins()
    assert_same_scores(stock, patched, support_ids=some_ids(tiny.batch()["labels"]))


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5, 200]}],
    ids=lambda settings: next(iter(settings)),
)
def test_adapters_on_the_head(settings):
    def adapted():
        config = peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": ["q_proj"], **settings})
        model = tiny.model(tie_word_embeddings="trainable_token_indices" in settings)
        return tiny.fill(peft.get_peft_model(model, config))

    stock, patched = adapted(), adapted()
    report = logitless.patch(patched)
    assert_same_scores(stock, patched)
    assert report.fused_calls == 1


def test_shift_labels_are_scored_where_they_are():
    _, patched, _ = tiny.twins()
    inputs = tiny.batch()
    want = token_scores(patched, **inputs)
    got = token_scores(patched, **inputs, shift_labels=tiny.shifted(inputs["labels"]), return_dict=False)
    assert got.keys() == {"log_probs", "mask"}
    torch.testing.assert_close(got.log_probs, torch.nn.functional.pad(want.log_probs, (0, 1)))
    torch.testing.assert_close(-want.log_probs.sum() / want.mask.sum(), patched(**inputs).loss)


def test_no_labels_that_count_give_zeros_with_a_gradient():
    _, patched, _ = tiny.twins()
    ids = tiny.batch()["input_ids"]
    scores = token_scores(patched, input_ids=ids, labels=torch.full_like(ids, -100))
    scores.log_probs.sum().backward()
    assert not scores.log_probs.any() and not any(each.grad.any() for each in patched.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    stock, patched, report = tiny.twins("gemma2", final_logit_softcapping=2.0)
    with mode():
        got, want = token_scores(patched, **tiny.batch()), from_logits(stock, **tiny.batch())
    torch.testing.assert_close(got.log_probs, want["log_probs"].float())
    assert report.fused_calls == 1


def test_the_logits_are_never_whole():
    _, patched, _ = tiny.twins(vocab_size=4099)
    inputs = tiny.batch(rows=16, length=64)
    token_scores(patched, **tiny.batch())  # The first call may probe, on made-up logits.
    with tiny.LargestTensor() as largest:
        token_scores(patched, **inputs, outputs=["entropy"], scratch_bytes=4 << 20).entropy.sum().backward()
    assert largest.elements < 16 * 64 * 4099 / 4


@pytest.mark.parametrize("support", [None, some_ids(tiny.batch()["labels"])], ids=["whole vocabulary", "support"])
def test_a_head_that_cannot_be_fused_is_scored_from_its_logits(support):
    stock, patched, report = tiny.twins()
    for model in (stock, patched):
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.abs())
    with pytest.warns(FallbackWarning, match="watches the head"):
        assert_same_scores(stock, patched, support_ids=support)
    assert (report.fused_calls, sum(report.fallbacks.values())) == (0, 1)
    report.strict = True
    with pytest.raises(UnsupportedModelError, match="watches the head"):
        token_scores(patched, **tiny.batch())


def test_a_forward_that_changes_its_logits_only_without_labels_is_caught():
    class Sharpening(type(tiny.model())):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
            output.logits = output.logits * (2 if labels is None else 1)
            return output

    model = Sharpening(tiny.config())
    assert logitless.patch(model).fused
    with pytest.raises(RuntimeError, match="changed its logits"):
        token_scores(model, **tiny.batch())


def test_a_copy_scores_with_its_own_weights():
    stock, patched, report = tiny.twins()
    twin = copy.deepcopy(patched)
    torch.nn.init.zeros_(patched.lm_head.weight)
    assert_same_scores(stock, twin)
    assert report.fused_calls == 0


def test_the_balancing_loss_comes_along():
    stock, patched, _ = tiny.twins("mixtral", num_local_experts=4, output_router_logits=True)
    torch.testing.assert_close(token_scores(patched, **tiny.batch()).aux_loss, stock(**tiny.batch()).aux_loss)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": None}, ValueError, "need labels or shift_labels"),
        ({"labels": [[1, 2]]}, TypeError, "labels must be a tensor, not list"),
        ({"labels": torch.full((2, 12), 500)}, ValueError, "500"),
        ({"ignore_index": "pad"}, TypeError, "ignore_index must be an int, not 'pad'"),
        ({"outputs": ["logits"]}, ValueError, "logits"),
        ({"temperature": 0.0}, ValueError, "temperature.*0.0"),
        ({"score_ids": torch.zeros(2, 11, 3, dtype=torch.long)}, ValueError, r"score_ids.*not \(2, 11, 3\)"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        token_scores(tiny.twins()[1], **{**tiny.batch(), **changes})


def test_labels_of_another_length():
    inputs = tiny.batch()
    with pytest.warns(FallbackWarning), pytest.raises(ValueError, match=r"labels are \(2, 11\).*scores \(2, 12\)"):
        token_scores(tiny.twins()[1], input_ids=inputs["input_ids"], labels=inputs["labels"][:, 1:])


def test_an_unpatched_model_is_refused():
    with pytest.raises(ValueError, match="LlamaForCausalLM is not patched"):
        token_scores(tiny.model(), **tiny.batch())


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_another_ignore_index_masks_the_scores_as_it_does_the_loss(name):
    _, patched, report = tiny.twins()
    ids = tiny.batch()["input_ids"]
    inputs = {"input_ids": ids, name: ids, "ignore_index": 200}
    scores = token_scores(patched, **inputs)
    assert not scores.mask.all() and report.fused_calls == 1
    torch.testing.assert_close(-scores.log_probs.sum() / scores.mask.sum(), patched(**inputs).loss)


def test_labels_that_the_models_loss_takes_as_aligned_are_not_shifted():
    model = tiny.fill(Aligned(tiny.config()))
    report = logitless.patch(model)
    scores = token_scores(model, **tiny.batch())
    assert scores.log_probs.shape == (tiny.BATCH, tiny.LENGTH) and report.fused_calls == 1
    torch.testing.assert_close(-scores.log_probs.sum() / scores.mask.sum(), model(**tiny.batch()).loss)
