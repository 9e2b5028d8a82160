import pytest

from tests.finetune.after.commands import refusal


@pytest.mark.parametrize("key", ["init_lora_weights", "Init_LoRA_Weights"])
def test_an_initialisation_that_cannot_be_repeated_is_refused(configure, capsys, key):
    message = refusal(capsys, "check", configure(lora={key: "pissa_niter_4"}))
    assert "'pissa_niter_4' takes a random part" in message and "Use 'pissa'" in message


def test_an_unknown_initialisation_lists_only_real_choices(configure, capsys):
    message = refusal(capsys, "check", configure(lora={"init_lora_weights": "pisa"}))
    assert "'pissa' or" in message and "niter" not in message
