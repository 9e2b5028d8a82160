"""verl's own FSDP engine on one CPU rank, without Ray: a step from its logits, and from our scores."""

from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.utils.experimental import torch_functional
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine.fsdp import transformer_impl

from logitless.hf import FallbackWarning
from logitless.hf.head.sharding import whole
from logitless.hf.state import STATE
from tests.hf import tiny
from tests.trainers import runs

STOCK_BUILD, STOCK_SCORES = transformer_impl.FSDPEngine._build_module, torch_functional.FusedLinearForPPO.forward
LINE = {"external_lib": "logitless.integrations.verl", "use_fused_kernels": True}
PROMPT, ANSWERS = 24, (5, 9, 2, 7)


@pytest.fixture(scope="module", autouse=True)
def one_cpu_rank(tmp_path_factory):
    runs.print_versions("verl", "peft")
    with pytest.MonkeyPatch.context() as change:
        change.setenv("GLOO_SOCKET_IFNAME", "lo")
        change.setattr(transformer_impl, "device_name", "cpu")
        change.setattr(transformer_impl, "get_device_name", lambda: "cpu")
        change.setattr(transformer_impl, "get_device_id", lambda: "cpu")
        change.setattr("verl.workers.engine.fsdp.utils.get_device_name", lambda: "cpu")
        dist.init_process_group("gloo", f"file://{tmp_path_factory.mktemp('rank') / 'store'}", world_size=1, rank=0)
        yield
        dist.destroy_process_group()


def unbuilt(folder, **settings):
    config = HFModelConfig(
        path=str(folder), load_tokenizer=False, override_config={"attn_implementation": "sdpa"}, **settings
    )
    options = FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False)
    return transformer_impl.FSDPEngineWithLMHead(config, options, FSDPOptimizerConfig(), CheckpointConfig())


def engine_for(folder, **settings):
    engine = unbuilt(folder, **settings)
    config, options, module = engine.model_config, engine.engine_config, engine._build_module()
    if any(each.is_meta for each in module.parameters()):
        buffers = dict(module.named_buffers())
        module.to_empty(device="cpu")
        for name, each in module.named_buffers():
            each.copy_(buffers[name])
    module = tiny.fill(engine._build_lora_module(module) if config.lora_rank else module).train()
    mixed = torch.distributed.fsdp.MixedPrecisionPolicy(cast_forward_inputs=True)
    if "lm_head" not in config.target_modules:  # verl cannot shard an adapter on the head.
        transformer_impl.apply_fsdp2(module, {"mesh": engine.device_mesh, "mp_policy": mixed}, options)
    engine.module, engine._autocast_dtype = module, torch.float32
    return engine


def group_of_answers(engine):
    ids = tiny.batch(rows=len(ANSWERS), length=PROMPT + max(ANSWERS))["input_ids"]
    rows = [torch.cat([ids[0, :PROMPT], row[PROMPT:][:count]]) for row, count in zip(ids, ANSWERS, strict=True)]
    tensors = {"input_ids": rows, "position_ids": [torch.arange(len(row)) for row in rows]}
    settings = {name: getattr(engine.model_config, name) for name in ("use_remove_padding", "use_fused_kernels")}
    return tensordict_utils.get_tensordict(
        {name: torch.nested.as_nested_tensor(each, layout=torch.jagged) for name, each in tensors.items()},
        settings | {"temperature": 0.7, "calculate_entropy": True},
    )


def step(engine):
    """Return the answers' log-probs and entropies, and the gradients of a loss that weights each differently."""
    seen = []

    def loss_function(model_output, data, dp_group):
        seen.extend(
            torch.cat([row[PROMPT - 1 : -1] for row in model_output[name].unbind()])
            for name in ("log_probs", "entropy")
        )
        return (torch.linspace(-1, 1, sum(ANSWERS)) * (seen[0] + 0.3 * seen[1])).sum(), {}

    engine.forward_step(group_of_answers(engine), loss_function, forward_only=False)[0].backward()
    trained = [(name, each) for name, each in engine.module.named_parameters() if each.requires_grad]
    return seen, {name: whole(each.grad) for name, each in trained}


def report_of(model):
    return next(vars(each)[STATE].report for each in model.modules() if STATE in vars(each))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("qwen2", {}, {}),
        ("gemma2", {"final_logit_softcapping": 0.5, "tie_word_embeddings": True}, {}),
        ("llama", {}, {"lora_rank": 4}),
        ("llama", {}, {"lora_rank": 4, "target_modules": ["q_proj", "up_proj", "lm_head"]}),
    ],
    ids=["plain", "soft-cap", "LoRA", "LoRA on the head"],
)
def test_a_step_is_that_from_the_logits(tmp_path, monkeypatch, packed, family, changes, settings):
    tiny.model(family, **changes).save_pretrained(tmp_path)
    with monkeypatch.context() as stock:
        stock.setattr(transformer_impl.FSDPEngine, "_build_module", STOCK_BUILD)
        want, want_gradients = step(engine_for(tmp_path, use_remove_padding=packed, **settings))
    engine = engine_for(tmp_path, use_remove_padding=packed, **settings, **LINE)
    (got, gradients), report = step(engine), report_of(engine.module)
    print(report)
    torch.testing.assert_close(got, want)
    assert tiny.largest_error(gradients, want_gradients)[0] < runs.FP32[1]
    assert (report.fused_calls, report.fallbacks, report.tokens_computed) == (1, {}, PROMPT + sum(ANSWERS))


def test_a_rank_that_builds_the_model_without_data(tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path)
    want = step(engine_for(tmp_path, **LINE))
    monkeypatch.setattr(transformer_impl, "get_init_weight_context_manager", lambda **_: accelerate.init_empty_weights)
    assert unbuilt(tmp_path, **LINE)._build_module().lm_head.weight.is_meta
    engine = engine_for(tmp_path, **LINE)
    torch.testing.assert_close(step(engine), want)
    report = report_of(engine.module)
    assert report.fused_calls == 1 and report.layer_calls.keys() == {"rms_norm", "rope", "swiglu"}


def test_a_vision_model_keeps_verls_forward_with_our_op(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes), text_config=tiny.config(), image_token_index=0
    )
    cls = transformers.LlavaForConditionalGeneration
    cls(config).save_pretrained(tmp_path)
    monkeypatch.setattr(cls, "forward", cls.forward)
    model = unbuilt(tmp_path, **LINE, fused_kernel_options={"impl_backend": "triton"})._build_module()
    ids = tiny.batch()["input_ids"]
    got = model(input_ids=ids, temperature=0.7, return_dict=True)
    assert "FusedLinearForPPO" in report_of(model).head and "FusedHead" in got.entropy.grad_fn.name()
    monkeypatch.setattr(torch_functional.FusedLinearForPPO, "forward", STOCK_SCORES)
    results = [got, model(input_ids=ids, temperature=0.7, return_dict=True)]
    leaves = [model.lm_head.weight, model.get_input_embeddings().weight]
    losses = [(each.log_probs * each.entropy).sum() for each in results]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, leaves)] for loss in losses), rtol=1e-4, atol=1e-4)


def test_without_use_fused_kernels_there_is_a_warning(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with pytest.warns(FallbackWarning, match="use_fused_kernels=True"):
        unbuilt(tmp_path, **LINE | {"use_fused_kernels": False})._build_module()


def test_a_critic_is_left_alone(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    engine = unbuilt(tmp_path, external_lib=LINE["external_lib"], model_type="value_model")
    with mock.patch(
        "verl.utils.model.load_valuehead_model", lambda **_: tiny.model()
    ):  # It insists on flash attention.
        assert STATE not in vars(engine._build_module())


def test_sequence_parallelism_turns_unpadding_off(tmp_path, request):
    from logitless.integrations import verl

    tiny.model().save_pretrained(tmp_path)
    engine = unbuilt(tmp_path, **LINE)
    engine.ulysses_sequence_parallel_size = 2
    report = report_of(engine._build_module())
    assert report.fused and not report.unpad
    request.addfinalizer(verl.install)
    verl.install(graphs=True)
    with pytest.raises(ValueError, match="cannot be combined with verl's sequence parallelism"):
        engine._build_module()
