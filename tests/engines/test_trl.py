"""TRL's trainers over sharding engines, patched against stock, on two CPU ranks."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from torch.distributed.tensor import DTensor

from tests.engines import launch, loops, trainers
from tests.engines.cases import LORA, LORA_ON_HEAD, TIED, Case
from tests.hf.trainers.trl import trl_runs

UNTIED = Case("untied")


@dataclass(frozen=True)
class TRL(trainers.Trainer):
    kind: str = "SFT"

    def build(self, case):
        # Made first, because under ZeRO-3 the arguments are what has the models built under zero.Init.
        settings = {"use_cpu": False, **self.engine_arguments(), **({"beta": 0.0} if self.kind == "GRPO" else {})}
        arguments = trl_runs.arguments(self.kind, **settings, bf16=self.precision == "bf16")
        model = loops.Loop.build(self, case)
        model.training_arguments = arguments
        return model

    def other_model(self, case, epsilon):
        model = loops.Loop.build(self, case)
        self.fill(model)
        model.model.norm.variance_epsilon = epsilon  # So that it is not the policy over again.
        return model

    def train(self, model, case, on_wrapped):
        extras, before = {}, {}
        if self.kind == "DPO" and case.lora is None:
            extras["ref_model"] = self.other_model(case, 0.1)
        if self.kind == "Distillation":
            extras["teacher_model"] = self.other_model(case, 3.0)

        def begin():
            self.assert_engaged(trainer.model_wrapped)
            if "ref_model" in extras and self.engine != "ddp":
                weight = extras["ref_model"].lm_head.weight
                assert isinstance(weight, DTensor) if self.engine == "fsdp2" else weight.numel() == 0
            before.update(self.weights(trainer.model_wrapped))

        arguments = vars(loops.language_model(model)).pop("training_arguments")
        # TRL's own head refuses an adapter, so there the stock run reads logits.
        by_logits = case == LORA_ON_HEAD and not hasattr(loops.language_model(model), "_logitless")
        with trl_runs.counting_trl() as counts, trl_runs.on_plain_logits(self.kind) if by_logits else nullcontext():
            trainer = trl_runs.trainer(
                self.kind, model, arguments, callbacks=[trainers.BeforeTraining(begin)], **extras
            )
            trainer.train()
            update = {name: after - before[name] for name, after in self.weights(trainer.model_wrapped).items()}
            trainer.evaluate()
        run = trl_runs.Run(trl_runs.logs(trainer), update, counts["calls"], trl_runs.fused_calls(trainer))
        return {"run": vars(run)}


MATRIX = [
    ("SFT", "zero3", [UNTIED, TIED, LORA_ON_HEAD]),
    ("SFT", "fsdp2", [UNTIED, TIED]),
    ("DPO", "zero3", [UNTIED, TIED, LORA, LORA_ON_HEAD]),
    ("DPO", "fsdp2", [UNTIED, TIED, LORA_ON_HEAD]),
    ("DPO", "ddp", [UNTIED]),
    ("GRPO", "zero3", [UNTIED]),
    ("Distillation", "zero3", [UNTIED, TIED]),
    ("Distillation", "fsdp2", [UNTIED, TIED]),
]
NAMES = {"zero3": "ZeRO-3", "fsdp2": "FSDP2", "ddp": "DDP"}


@pytest.mark.parametrize(
    ("loop", "case"),
    [
        pytest.param(TRL(name, engine=engine, kind=kind), case, id=f"{name}: {case.name}")
        for kind, engine, some in MATRIX
        for name in [f"TRL {kind}, {NAMES[engine]}"]
        for case in some
    ],
)
def test_trains_as_stock(request, loop, case):
    if case.lora is not None:
        launch.skip_deepspeed_with_lora_where_broken(loop.engine)
    launch.label(request, loop.name, case.name, loop.device)
    stock, patched = launch.stock_and_patched(request)
    for want, got in zip(stock, patched, strict=True):
        want, got = trl_runs.Run(**want["run"]), trl_runs.Run(**got["run"])
        trl_runs.assert_same(got, want)
        if case == LORA_ON_HEAD:
            assert got.trl_calls == 0 and got.fused_calls["policy"] > 2 * trl_runs.STEPS
        else:
            trl_runs.assert_took_over(got, want)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_sft_in_mixed_precision(request, tmp_path, engine):
    loop = TRL(f"TRL SFT, {NAMES[engine]}, bf16", precision="bf16", engine=engine)
    launch.label(request, loop.name, UNTIED.name, loop.device)
    stock, patched = launch.run([(loop, UNTIED, "stock"), (loop, UNTIED, "patched")], tmp_path)
    for want, got in zip(stock, patched, strict=True):
        want, got = trl_runs.Run(**want["run"]), trl_runs.Run(**got["run"])
        trl_runs.assert_same(got, want, metrics=3e-2, update=launch.TOLERANCES["bf16"][1])
        trl_runs.assert_took_over(got, want)
