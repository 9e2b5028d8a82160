import re

import pytest

from logitless.bench.step.contenders import is_under_test, parse_contender


def test_options_reach_the_patch_as_values():
    contender = parse_contender("logitless:graphs=true:unpad=None:precision=fp8-all:memory=22GiB:layers=rope+lora")
    expected = {"graphs": True, "unpad": None, "precision": "fp8-all", "memory": "22GiB", "layers": ["rope", "lora"]}
    assert contender.options == expected


def test_the_benchmark_s_own_options_do_not():
    contender = parse_contender("logitless-fp8:jobs=moe-[fl]*+1b:cap=23.5:checkpointing=False:warmup=2")
    assert contender.options == {"precision": "fp8"} and contender.jobs == ("moe-full", "moe-lora", "llama1b-full")
    assert (contender.cap, contender.checkpointing, contender.warmup) == (23.5, False, 2)
    assert contender.name == "logitless-fp8:cap=23.5:checkpointing=False:warmup=2"


def test_peers_get_their_best_unless_told_otherwise():
    names = ("stock", "logitless", "liger", "compile-fp8", "compile:flatten=False")
    assert [parse_contender(name).flatten for name in names] == [False, False, True, True, False]
    names = ("liger", "liger-best", "liger-best:chunk_mem_const=8")
    assert [parse_contender(name).options.get("chunk_mem_const") for name in names] == [None, 16, 8]


def test_another_tree_is_not_under_test(tmp_path):
    (package := tmp_path / "src" / "logitless").mkdir(parents=True)
    (package / "__init__.py").touch()
    for path in (tmp_path, tmp_path / "src"):
        contender = parse_contender(f"logitless:tree={path}")
        assert contender.tree == package and not contender.options and not is_under_test(contender.name)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("unsloth:cap=1", "unknown contender 'unsloth'"),
        ("logitless:graphs", "name=value, not 'graphs'"),
        ("logitless:tree=nowhere", "'nowhere' is no source tree"),
        ("logitless:jobs=70b", "unknown job '70b'"),
        ("stock:graphs=True", "stock has no option 'graphs'"),
        ("stock:cap=23GiB", "not '23GiB'"),
        ("stock:warmup=0", "not '0'"),
        ("liger:flatten=no", "not 'no'"),
    ],
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        parse_contender(text)
