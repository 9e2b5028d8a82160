"""Models in which attention is not the only thing that mixes tokens are found, and stay as they are."""

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

import logitless
from logitless.hf.backbone import unpad
from logitless.hf.backbone.batch import Form
from logitless.hf.backbone.probe import probe
from logitless.hf.snapshot import Memo, Snapshot
from tests.hf import tiny
from tests.hf.backbone.batches import assert_steps_aside, assert_unpadded, packed, padded, twins


class After(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function, self.enabled = inner, function, True

    def forward(self, x):
        return self.function(self.inner(x)) if self.enabled else self.inner(x)


def in_second_layer(function, name="mlp"):
    def change(model):
        layer = model.model.layers[1]
        layer.set_submodule(name, After(layer.get_submodule(name), function))

    return change


def previous(x):
    return nn.functional.pad(x, (0, 0, 1, -1))


def fill_capacity(x):
    return x * ((x[..., :1] > 0).cumsum(1) < 1000)


def warm_up_with_length(x):
    return x * (1 + (torch.arange(x.shape[1])[:, None] / 8192).floor())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (in_second_layer(lambda x: x + previous(x)), "hidden states would differ"),
        (in_second_layer(lambda x: x + 1e-9 * previous(x)), "something other than attention mixes"),
        (in_second_layer(lambda x: x + 1e-9 * previous(x), "self_attn.k_proj"), "something other than attention"),
        (in_second_layer(lambda x: x + (x.mean(1, True) - x.mean(1, True).detach())), "something other than attention"),
        (in_second_layer(lambda x: x + previous(x).detach()), "hidden states would differ"),
        (in_second_layer(fill_capacity), "running count"),
        (in_second_layer(warm_up_with_length), "index in the row"),
    ],
    ids=["a leak", "a faint leak", "in the keys", "only in gradients", "only in values", "capacity", "long rows"],
)
def test_a_layer_that_looks_beyond_its_token(change, reason):
    assert_steps_aside(*twins(change), reason)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, ""),
        ("mamba", {"state_size": 4}, ""),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 16}, "in chunks"),
    ],
    ids=["convolution", "recurrent", "bidirectional", "chunks"],
)
def test_real_architectures_that_are_refused(family, changes, reason):
    assert_steps_aside(*twins(family=family, **changes), reason)


def test_attention_that_ignores_the_rows_it_is_given():
    class Unmasked(modeling_llama.LlamaAttention):
        def forward(self, hidden_states, position_embeddings, **_):
            return super().forward(hidden_states, position_embeddings, None)

    def change(model):
        model.model.layers[1].self_attn.__class__ = Unmasked

    assert_steps_aside(*twins(change), "hidden states would differ")


def test_an_eager_function_with_a_term_that_shows_only_in_large_scores(monkeypatch):
    source = "def attend(module, q, k, v, *a, **kw): return stock(module, q.clamp(-20, 20), k, v, *a, **kw)"
    scope = {"__name__": modeling_llama.__name__, "stock": modeling_llama.eager_attention_forward}
    exec(source, scope)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", scope["attend"])
    assert_steps_aside(*twins(attn_implementation="eager"), "computes more than a softmax")


def test_a_router_s_loss_that_counts_padding(monkeypatch):
    balance = modeling_mixtral.load_balancing_loss_func
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *args: balance(*args[:3]))
    models = twins(family="mixtral", num_local_experts=4, num_experts_per_tok=2)
    assert_unpadded(*models)
    assert_steps_aside(*models, "loss would differ", {**padded(), "output_router_logits": True})


def test_a_buffer_that_counts_tokens():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.seen += x.shape[:-1].numel()
            return x

    assert_steps_aside(*twins(lambda model: in_second_layer(Counter())(model)), "buffers keep statistics")


def test_a_change_after_the_first_call_is_probed(monkeypatch):
    stock, patched, _ = models = twins()
    assert_unpadded(*models)
    for model in (stock, patched):
        in_second_layer(lambda x: x + previous(x))(model)
    assert_steps_aside(*models, "would differ")
    stock.model.layers[1].mlp.enabled = patched.model.layers[1].mlp.enabled = False
    assert_unpadded(*models)
    monkeypatch.setattr(After, "forward", lambda self, x: previous(self.inner(x)))
    assert_steps_aside(*models, "would differ")


def test_a_window_that_is_set_after_the_first_call_is_heeded():
    models = twins(family="mistral", sliding_window=None)
    before = assert_unpadded(*models)
    models[0].config.sliding_window = models[1].config.sliding_window = 3
    assert assert_unpadded(*models).loss != before.loss


def test_a_layer_that_stores_something_for_the_training_loop():
    class Penalised(After):
        def forward(self, x):
            self.penalty = x.square().mean()
            return self.inner(x)

    def change(model):
        model.model.layers[1].mlp = Penalised(model.model.layers[1].mlp, None)

    assert_steps_aside(*twins(change), "stores `penalty`")


def test_a_verdict_with_the_adapters_off_is_not_used_with_them_on():
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["down_proj"], "r": 4}
    if not hasattr(peft, "LilyConfig"):
        pytest.skip("this PEFT has no adapter that averages over the tokens")
    _, model, report = models = twins(lambda model: peft.get_peft_model(model, peft.LilyConfig(**settings)))
    with torch.no_grad(), model.disable_adapter():
        model(**padded())
    assert report.unpadded_calls == 1
    assert_steps_aside(*models, "would differ")


def test_a_setting_that_changes_in_every_step_is_not_probed_in_each(monkeypatch):
    _, model, report = twins(num_hidden_layers=1)
    model(**padded())
    probes = []
    monkeypatch.setattr(unpad, "probe", lambda *args: probes.append(1) or probe(*args))
    monkeypatch.setattr(unpad, "MOST_PROBES_AT_ONCE", 2)
    for step in range(4):
        model.global_step = step  # No code reads it.
        model(**padded())
    assert len(probes) <= 1 and report.unpadded_calls == 5  # The first call may have had RoPE wrapped.
    for step in range(6):
        model.model.layers[0].self_attn.scaling = 0.1 + step
        model(**padded())
    assert len(probes) == 2 and "keep changing" in str(report)
    monkeypatch.setattr(unpad, "CALLS_PER_PROBE", 1)
    before = report.unpadded_calls
    model(**padded())
    assert report.unpadded_calls == before + 1


def test_what_trainers_do_in_every_step_does_not_probe_again(monkeypatch):
    _, model, report = twins(lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")))

    def step():
        model.train().gradient_checkpointing_enable()
        tiny.step(model, padded())
        model.gradient_checkpointing_disable()
        with torch.no_grad(), model.disable_adapter():
            model(**padded())
        model.eval()(**packed("abc de"))
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=1, pad_token_id=0)
        for buffer in model.buffers():
            buffer.copy_(buffer.clone())

    for _ in range(2):
        step()
    monkeypatch.setattr(unpad, "probe", lambda *_: pytest.fail("the model was probed"))
    step()
    assert report.unpadded_calls == 9


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_model_of_full_width_is_probed_without_its_weights(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, num_hidden_layers=2)
        )
    logitless.patch(model)
    state = torch.get_rng_state()
    recipe = probe(model, Form(False, True, False, False, ()), None, False, Snapshot())
    assert recipe.backbone is model.model and list(recipe.formulas) == [each.self_attn for each in model.model.layers]
    assert torch.equal(state, torch.get_rng_state())


def test_rounding_that_grows_in_each_layer_is_not_taken_for_a_difference():
    """Gemma 4 does not scale its attention's scores down, so with wide heads it amplifies any error."""
    config = transformers.AutoConfig.for_model("gemma4_text")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    assert (
        len(unpad.find_recipe(model, Form(False, True, False, False, ()), Memo()).formulas) == config.num_hidden_layers
    )
