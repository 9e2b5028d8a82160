import copy

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.finetune.tiny import infill_rows, save_random_model, succeed, tiny_llama, write_rows

CHAT = [{"role": "user", "content": "name?"}, {"role": "assistant", "content": "self"}]


@pytest.mark.parametrize("lora", [None, {"target_modules": ["o_proj", "down_proj", "lm_head"]}], ids=["full", "lora"])
def test_the_saved_model_stops_at_the_end_of_a_turn(configure, tmp_path, tokenizer, capsys, lora):
    write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}] * 4)
    settings = {"data": "rows.jsonl", "eval_fraction": 0} | ({"lora": lora} if lora else {})
    succeed(configure({"max_steps": 25, "learning_rate": 2e-2, "save_strategy": "no"}, **settings), capsys)
    out = str(tmp_path / "out")
    if lora:
        model = AutoPeftModelForCausalLM.from_pretrained(out, generation_config=GenerationConfig.from_pretrained(out))
    else:
        model = AutoModelForCausalLM.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    ids = model.generate(input_ids=prompt.input_ids, max_new_tokens=9)
    assert tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) == "self</turn>"


def test_the_end_of_a_middle_becomes_a_stop(configure, tmp_path, coder, capsys):
    tokenizer = copy.deepcopy(coder)
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    model = save_random_model(tmp_path / "m", tiny_llama(), tokenizer)
    succeed(configure({"max_steps": 1}, model=model, data=write_rows(tmp_path / "rows.jsonl", infill_rows(4))), capsys)
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, len(tokenizer) - 1]
