"""`patch(model, precision="fp8")`: the FP8 matmuls run where they can, and the report says where they did not."""

import pytest
import torch

import logitless
from logitless.hf.scores import Scoring
from logitless.integrations.switches import switch_on
from logitless.ops.head import routes
from tests.hf import tiny
from tests.hf.models import batch, on_device
from tests.ops.head.fp8_calls import matmuls  # noqa: F401
from tests.ops.setups import HOPPER


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(routes, "FP8_LEAST", (0, 0, 0))
    with HOPPER.active():
        yield


def pair(family="llama"):
    """A model on the exact route, one in FP8, and the latter's report."""
    exact, model = on_device(*(tiny.model(family).bfloat16() for _ in range(2)))
    logitless.patch(exact, layers=False)
    return exact, model, logitless.patch(model, layers=False, precision="fp8")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_loss_is_the_exact_route_s_and_the_head_s_gradient_is_close(any_size, matmuls, family):  # noqa: F811
    *models, report = pair(family)
    (want, want_gradients), (got, gradients) = (tiny.step(model, batch()) for model in models)
    error = (gradients["lm_head.weight"] - want_gradients["lm_head.weight"]).norm()
    assert got.loss == want.loss and 0 < error < 6e-3 * want_gradients["lm_head.weight"].norm()
    with torch.no_grad():
        models[1](**batch())
    assert len(matmuls) == 2 and report.ran_in_fp8 and "backward fp8\n" in str(report) and not report.notes


def test_log_probs_get_it_only_if_their_gradients_are_known_to_agree(any_size, matmuls):  # noqa: F811
    *models, report = pair()
    for model in models:  # As TRL's SFT asks.
        model(**batch(), scoring=Scoring(("entropy",), uniform_upstream=True)).log_probs.sum().backward()
    want, got = (model.lm_head.weight.grad for model in models)
    assert (got - want).norm() < 6e-3 * want.norm() and len(matmuls) == 2 and not report.notes
    with pytest.warns(UserWarning, match="per token"):
        logitless.token_scores(models[1], **batch()).log_probs.sum().backward()
    assert len(matmuls) == 2


def test_a_call_that_cannot_have_it_is_exact_and_noted_once():
    stock, model = tiny.model(), tiny.model()
    report = logitless.patch(model, precision="fp8", strict=True)
    with torch.no_grad():
        model(**tiny.batch())
    assert not report.notes
    with pytest.warns(UserWarning, match="gives way to the exact route, as the route is torch") as caught:
        for _ in range(2):
            tiny.assert_same_step(stock, model)
    assert len([each for each in caught if "fp8" in str(each.message)]) == len(report.notes) == 1
    assert report.ran_in_fp8 is False and report.notes[0] in str(report)


@pytest.mark.parametrize("options", [{}, {"scoring": Scoring(uniform_upstream=True)}], ids=["loss", "log-probs"])
def test_under_compile_a_call_that_does_not_get_it_is_noted(any_size, matmuls, options):  # noqa: F811
    (model,) = on_device(tiny.model().to(torch.bfloat16 if options else torch.float32))
    report = logitless.patch(model, precision="fp8")
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="per token" if options else "the route is general"):
        output = torch.compile(model, fullgraph=not options, backend="aot_eager")(**batch(), **options)
    (output.log_probs.sum() if options else output.loss).backward()
    assert report.ran_in_fp8 is False and len(report.notes) == 1 and not matmuls


def test_a_trainer_s_switch_keeps_it_and_patching_again_sets_it():
    model = tiny.model()
    report = logitless.patch(model, precision="fp8")
    assert switch_on(model, {}).precision == "fp8" and "fp8" in str(report)
    assert logitless.patch(model).precision == "exact" and "fp8" not in str(report)


@pytest.mark.parametrize(
    ("options", "words"), [({"precision": "FP8"}, "got 'FP8'"), ({"precision": "fp8", "head": False}, "head=False")]
)
def test_a_bad_choice_is_named_and_changes_nothing(options, words):
    model = tiny.model()
    with pytest.raises(ValueError, match=words):
        logitless.patch(model, **options)
    assert torch.is_tensor(model(**tiny.batch()).logits)
