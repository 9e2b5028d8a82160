import pytest
import torch
import torch.nn.functional as F

from logitless.bench.head import floor, inputs
from logitless.bench.head.inputs import make_inputs
from logitless.bench.head.reference import head_reference, relative_error
from logitless.bench.head.shapes import Shape

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_inputs_are_repeatable_with_peaked_logits_and_likely_targets():
    made = make_inputs(Shape(512, 64, 1000), torch.float32, CPU)
    assert torch.equal(made.target, make_inputs(Shape(512, 64, 1000), torch.float32, CPU).target)
    logits = made.hidden @ made.weight.T
    assert logits.std().item() == pytest.approx(6, rel=0.05)
    # Targets drawn from the softmax have its entropy as their expected loss; neither argmax nor uniform ones do.
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    assert F.cross_entropy(logits, made.target).item() == pytest.approx(entropy.item(), rel=0.15)


def test_the_asked_share_of_labels_is_ignored():
    assert (make_inputs(Shape(64, 8, 50), torch.float32, CPU, ignored=0.5).target == -100).sum() == 32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ignored", [0.0, 0.5])
def test_chunked_reference_matches_fp64_autograd(monkeypatch, device, ignored):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(inputs, "CHUNK_ELEMENTS", 7 * 96)
    made = make_inputs(Shape(45, 16, 96), torch.bfloat16, torch.device(device), ignored)
    hidden, weight = made.hidden.double().requires_grad_(), made.weight.double().requires_grad_()
    loss = F.cross_entropy(hidden @ weight.T, made.target)
    loss.backward()
    reference = head_reference(made)
    for name, expected in {"loss": loss.detach(), "dX": hidden.grad, "dW": weight.grad}.items():
        assert relative_error(reference[name], expected) < (1e-12 if device == "cpu" else 1e-5)


def test_relative_error_undoes_the_loss_scale_and_leaves_its_arguments_alone():
    value, reference = torch.tensor([30.0, 45.0]), torch.tensor([3.0, 4.0])
    assert relative_error(value, reference, scale=10) == pytest.approx(0.1)
    assert value.tolist() == [30, 45]
    assert relative_error(torch.zeros(2), reference) == 1


@pytest.mark.parametrize("gradients", [(), ("dX",), ("dX", "dW")])
def test_floor_does_one_product_and_one_more_for_each_gradient(monkeypatch, gradients):
    monkeypatch.setattr(floor, "MAX_ROWS", 16)
    made = make_inputs(Shape(40, 8, 50), torch.float32, CPU)
    step = floor.matmul_floor(made, gradients)
    step()
    with torch.profiler.profile() as profile:
        outputs = step()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 3 * (1 + len(gradients))
    probabilities = (made.hidden[:16] @ made.weight.T).softmax(1).repeat(3, 1)[:40]
    expected = {"dX": probabilities @ made.weight, "dW": probabilities.T @ made.hidden}
    torch.testing.assert_close(outputs, {name: expected[name] for name in gradients})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_floor_is_not_timed_on_zeros(dtype):
    made = make_inputs(Shape(4, 32, 128256), dtype, CPU)
    operand = floor.probabilities(made.hidden, made.weight)
    assert operand.isfinite().all()
    assert (operand == 0).float().mean() < 0.01
