from logitless.finetune.data.documents import Document
from logitless.finetune.data.encoding import SIZE_PER_TASK, grouped
from logitless.finetune.findings import Place


def test_large_chats_are_not_held_many_at_a_time():
    chat = Document(Place("rows"), {"messages": [{"role": "user", "content": "x" * SIZE_PER_TASK}]})
    assert max(map(len, grouped([chat] * 3))) == 1
