"""The patch's reach: one instance, for as long as it is wanted, through copies and other libraries' wrappers."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers

import logitless
from logitless.hf.context import local
from logitless.hf.patching import options_of
from logitless.integrations.switches import switch_on
from tests.hf import tiny


def attributes(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}


def test_patched_twice():
    stock, patched, report = tiny.twins()
    assert logitless.patch(patched) is report
    tiny.assert_same_step(stock, patched)
    assert report.fused_calls == 1
    logitless.unpatch(patched)
    assert attributes(patched) == attributes(stock)


def test_undone_and_patched_again():
    stock, patched, report = tiny.twins()
    logitless.unpatch(patched)
    logitless.unpatch(patched)
    assert not report.fused and patched.loss_function is stock.loss_function
    tiny.assert_same_step(stock, patched, fused=False, tolerance=1e-30)
    logitless.patch(patched)
    tiny.assert_same_step(stock, patched)


def test_undone_through_peft_after_it_copied_the_head():
    stock, patched, _ = tiny.twins()
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    stock, patched = (peft.get_peft_model(model, peft.LoraConfig(**settings)) for model in (stock, patched))
    logitless.unpatch(patched)
    assert attributes(patched) == attributes(stock)


def test_head_false_leaves_the_head_stock_without_a_warning():
    stock, patched, _ = tiny.twins()
    report = logitless.patch(patched, head=False, strict=True)
    assert not report.fused and "head=False" in str(report)
    tiny.assert_same_step(stock, patched, fused=False)


def test_other_models_are_untouched():
    before = tiny.model()
    forwards = type(before).forward, torch.nn.Linear.forward
    stock, patched, _ = tiny.twins()
    patched.model.norm.register_forward_hook(lambda *_: inner.append(stock(**tiny.batch(1))))
    inner = []
    assert tiny.is_fused(patched(**tiny.batch()))
    assert torch.equal(inner[0].logits, before(**tiny.batch(1)).logits)
    assert (type(before).forward, torch.nn.Linear.forward) == forwards


@pytest.mark.parametrize("labelled", [True, False])
def test_one_patched_model_called_inside_another(labelled):
    stock, outer, _ = tiny.twins()
    inner_stock, inner, _ = tiny.twins("gemma2")
    inputs, outputs = tiny.batch(1) if labelled else {"input_ids": tiny.batch(1)["input_ids"]}, []
    outer.model.norm.register_forward_hook(lambda *_: outputs.append(inner(**inputs)))
    tiny.assert_same_step(stock, outer)
    torch.testing.assert_close(outputs[0][0], inner_stock(**inputs)[0])


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deep", "pickle"]
)
def test_a_copy_uses_its_own_weights_and_report(duplicate):
    stock, original, report = tiny.twins()
    twin = duplicate(original)
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.zero_()
    tiny.assert_same_step(stock, twin)
    assert all(parameter.grad is None for parameter in original.parameters())
    assert (report.fused_calls, logitless.patch(twin).fused_calls) == (0, 1)
    logitless.unpatch(twin)
    assert tiny.is_fused(original(**tiny.batch()))


def test_unpickled_in_a_new_process(tmp_path):
    stock, patched, _ = tiny.twins()
    torch.save((patched, tiny.batch()), tmp_path / "model.pt")
    program = (
        "import sys, torch, transformers\n"
        "model, batch = torch.load(sys.argv[1], weights_only=False)\n"
        "output = model(**batch)\n"
        "print(output.loss.item(), type(output.logits).__name__)\n"
        "print(hasattr(transformers.Trainer.prediction_step, '__wrapped__'))"
    )
    words = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.pt"], text=True).split()
    assert float(words[0]) == pytest.approx(stock(**tiny.batch()).loss.item())
    assert words[1:] == ["SkippedLogits", "True"]


def test_a_data_parallel_replica_uses_its_own_weights():
    stock, patched, report = tiny.twins()
    replica = patched._replicate_for_data_parallel()
    replica._modules["lm_head"] = head = patched.lm_head._replicate_for_data_parallel()
    head.weight, head.bias = 2 * patched.lm_head.weight, None  # As torch.nn.parallel.replicate sets them.
    stock.lm_head.weight.data *= 2
    torch.testing.assert_close(replica(**tiny.batch()).loss, stock(**tiny.batch()).loss)
    assert report.fused_calls == 1


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [tiny.VOCAB + 9, tiny.VOCAB - 4])
def test_resized(tied, size):
    stock, patched, _ = tiny.twins(tie_word_embeddings=tied)
    for model in (stock, patched):
        model.resize_token_embeddings(size, mean_resizing=False)
        tiny.fill(model)
    inputs = {name: each.clamp(max=size - 1) for name, each in tiny.batch().items()}
    inputs["labels"][0, -1] = size - 1
    tiny.assert_same_step(stock, patched, inputs)


def test_a_saved_checkpoint_is_a_stock_one(tmp_path):
    stock, patched, _ = tiny.twins()
    tiny.step(patched, tiny.batch())
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert files[0] == files[1]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched")
    tiny.assert_same_step(stock, loaded, fused=False)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compiled_into_one_graph_once(family):
    stock, patched, report = tiny.twins(family, num_hidden_layers=1)
    torch.compiler.reset()
    try:
        torch.compile(stock, backend="eager", fullgraph=True)(**tiny.batch())
    except torch._dynamo.exc.Unsupported:
        pytest.skip("the stock model is not one graph with this transformers")
    patched.compile(backend="aot_eager", fullgraph=True)
    for seed in range(3):
        with torch._dynamo.config.patch(error_on_recompile=seed > 0):
            tiny.assert_same_step(stock, patched, tiny.batch(seed))
    assert (report.fused_calls, report.route) == (3, "torch")


def test_compiled_for_any_length_and_for_evaluation():
    stock, patched, report = tiny.twins("gemma2", num_hidden_layers=1)
    torch.compiler.reset()
    patched.compile(backend="aot_eager")
    for length in (12, 14, 17):
        tiny.assert_same_step(stock, patched, {**tiny.batch(length=length), "num_items_in_batch": torch.tensor(length)})
    with torch.no_grad():
        want = stock(**tiny.batch())
        torch.testing.assert_close(patched(**tiny.batch()).loss, want.loss)
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(local, "keep_logits", True)  # As Trainer does for compute_metrics.
            torch.testing.assert_close(patched(**tiny.batch()).logits, want.logits)
    assert report.fused_calls == 4


def test_compiled_with_a_head_that_peft_replaced_after_the_patch():
    *models, report = tiny.twins(num_hidden_layers=1)
    stock, patched = (
        tiny.fill(peft.get_peft_model(each, peft.LoraConfig(target_modules=["lm_head"]))) for each in models
    )
    torch.compiler.reset()
    patched.compile(backend="aot_eager")
    for seed in range(2):
        tiny.assert_same_step(stock, patched, tiny.batch(seed))
    assert report.fused_calls == 2


def test_two_threads_inside_the_model_at_once():
    stock, patched, report = tiny.twins()
    both_inside = threading.Barrier(3, timeout=60)

    def meet(*_):
        both_inside.wait()

    patched.model.norm.register_forward_hook(meet)
    batches = [tiny.batch(0), tiny.batch(1), {"input_ids": tiny.batch(2)["input_ids"]}]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda inputs: patched(**inputs), batches))
    for inputs, output in zip(batches, outputs, strict=True):
        torch.testing.assert_close(output[0], stock(**inputs)[0])
    assert report.fused_calls == 2


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_used_again_after_an_exception(error):
    stock, patched, _ = tiny.twins()

    def fail(*_):
        raise error

    with patched.model.norm.register_forward_hook(fail), pytest.raises(error):
        patched(**tiny.batch())
    assert patched.lm_head(torch.ones(tiny.BATCH, tiny.LENGTH, 32)).shape[-1] == tiny.VOCAB
    tiny.assert_same_step(stock, patched)


def test_generate_is_unchanged():
    stock, patched, report = tiny.twins()
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (
        model.eval().generate(tiny.batch()["input_ids"], use_cache=True, **settings) for model in (patched, stock)
    )
    assert torch.equal(got.sequences, want.sequences) and torch.equal(torch.cat(got.logits), torch.cat(want.logits))
    assert (report.fused_calls, report.fallbacks) == (0, {})


def test_the_signature_is_kept():
    stock, patched, _ = tiny.twins()
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)


def test_patching_draws_no_random_numbers():
    model, before = tiny.model("gpt2"), torch.get_rng_state()
    assert logitless.patch(model).fused
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("patch_first", [True, False])
def test_under_the_autocast_wrapper_of_accelerate(accelerator, patch_first):
    stock, model = accelerator.prepare(tiny.model()), tiny.model()
    if patch_first:
        logitless.patch(model)
    model = accelerator.prepare(model)
    report = logitless.patch(model)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    tiny.assert_same_step(stock, model, tolerance=3e-2)
    tiny.assert_same_step(stock, copy.deepcopy(model), tolerance=3e-2)
    logitless.unpatch(model)
    tiny.assert_same_step(stock, model, fused=False, tolerance=1e-30)
    report = logitless.patch(model)
    assert tiny.is_fused(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**tiny.batch()))
    assert report.fused_calls == 1


@pytest.mark.parametrize("through_liger", [False, True])
def test_a_pickle_names_only_the_stable_function_and_the_report(through_liger):
    model = peft.get_peft_model(tiny.model("gemma2"), peft.LoraConfig(target_modules=["up_proj", "lm_head"]))
    report = switch_on(model, {}, logits_in_eval=True) if through_liger else logitless.patch(model, strict=True)
    tiny.step(model, tiny.batch())
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    stored = pickle.dumps(model)
    loaded = Unpickler(io.BytesIO(stored)).load()
    assert {name for name in named if "logitless" in name} == {"logitless.hf.restore_model", "logitless.hf.Report"}
    assert b"_logitless" not in stored and options_of(loaded) == options_of(model)
    logitless.unpatch(model)
    tiny.assert_same_step(tiny.fill(model), tiny.fill(loaded))
    assert logitless.patch(loaded).fused_calls == 2 and report.fused_calls == 1


def test_a_copy_of_one_layer_is_a_stock_one():
    stock, patched, _ = tiny.twins()
    assert attributes(copy.deepcopy(patched.model.layers[0])) == attributes(stock.model.layers[0])
