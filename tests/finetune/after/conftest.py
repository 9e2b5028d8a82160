import copy

import pytest
from tokenizers.processors import TemplateProcessing

from tests.finetune.after.commands import TEMPLATE, chat, trained
from tests.finetune.tiny import save_random_model, tiny_llama, write_rows


@pytest.fixture(scope="session")
def base(tmp_path_factory, tokenizer):
    """A tied model with no template and no spare rows, whose tokenizer adds a start token."""
    plain = copy.deepcopy(tokenizer)
    plain.chat_template, plain.bos_token = None, "<s>"
    plain.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    architecture = tiny_llama(vocab_size=len(plain), tie_word_embeddings=True)
    return save_random_model(tmp_path_factory.mktemp("base"), architecture, plain)


@pytest.fixture(scope="session")
def chat_run(tmp_path_factory, base):
    """An adapter that has learnt to answer "yes" and to end its turn."""
    folder = tmp_path_factory.mktemp("chat")
    (folder / "chat.jinja").write_text(TEMPLATE)
    held = write_rows(folder / "held.jsonl", [chat("a", "yes"), chat("b b b", "no, not at all", "c", "yes")])
    settings = {"chat_template": "chat.jinja", "chat_template_kwargs": {"mood": "glad"}, "eval_data": held}
    lora = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    rows = [chat(f"{n}?", "yes") for n in range(8)]
    return trained(folder, base, rows, steps=25, lora=lora, eval_fraction=None, **settings)
