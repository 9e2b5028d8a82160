from pathlib import Path

import pytest
import yaml

from logitless.finetune.config import config_from, read_config
from logitless.finetune.errors import InputError
from logitless.finetune.model.lora import lora_config
from logitless.finetune.run.arguments import check_arguments, training_arguments
from logitless.finetune.yaml_files import parse_yaml

HEAD = "model: some/model\ndata: rows.jsonl\n"
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").rglob("*.yaml"))


@pytest.fixture
def read(tmp_path):
    def read_all(text, encoding="utf-8"):
        (tmp_path / "rows.jsonl").touch()
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        config = read_config(tmp_path / "run.yaml")
        return config, training_arguments(config), lora_config(config)

    return read_all


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_values_mean_what_their_writer_meant(read, encoding, newline):
    text = HEAD + (
        "max_length: 16_000\n\ntraining:\n  learning_rate: 1e-5\n  max_steps: 1e3\n  save_strategy: no\n"
        "  seed: 010\n  adam_epsilon: 1.5E-8\n  run_name: '1e-5'\n  do_eval: no\n"
    )
    config, args, lora = read(text.replace("\n", newline), encoding)
    assert (config.max_length, lora) == (16000, None)
    assert (args.learning_rate, args.adam_epsilon, args.seed, args.run_name) == (1e-5, 1.5e-8, 10, "1e-5")
    assert (args.max_steps, type(args.max_steps), args.save_strategy, args.do_eval) == (1000, int, "no", False)


def test_keys_may_be_in_another_case(read):
    config, args, _ = read(HEAD + "Max_Length: 8\nFIM: {Rate: 1}\nTraining: {Output_Dir: there, SEED: 7}")
    assert (config.max_length, config.fim.rate, config.data_seed, Path(args.output_dir).name) == (8, 1, 7, "there")


def test_numbers_may_be_quoted_and_choices_in_another_case(read):
    config, args, lora = read(
        HEAD + "max_length: '16_000'\nfim: {rate: '0.9', level: Repo}\nlora: {r: '4'}\n"
        "training: {learning_rate: '1e-5', seed: '1e3', output_dir: '007', run_name: Mine}"
    )
    assert (config.max_length, config.fim.rate, config.fim.level, lora.r) == (16000, 0.9, "repo", 4)
    assert (args.learning_rate, args.seed, config.data_seed) == (1e-5, 1000, 1000)
    assert (Path(args.output_dir).name, args.run_name) == ("007", "Mine")


def test_a_config_copied_from_a_page_means_the_same(read):
    text = HEAD + "folder:\n  exclude:\n    - a\ntraining:\n  seed: 7\n"
    assert read(f"```yaml\n{text}```\n".replace(" ", "\xa0"))[0] == read(text)[0]


def test_other_users_of_pyyaml_are_unaffected():
    assert yaml.safe_load("[1e-5, 010]") == ["1e-5", 8]


def test_paths_are_relative_to_the_config(read, tmp_path):
    config, args, _ = read(HEAD + "training: {output_dir: runs/a}")
    assert config.locate(config.data) == tmp_path / "rows.jsonl"
    assert Path(args.output_dir) == tmp_path / "runs" / "a"


def test_an_empty_lora_mapping_takes_the_defaults(read):
    assert read(HEAD + "lora: {}")[2].task_type == "CAUSAL_LM"


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_examples_are_valid(file):
    config = config_from(parse_yaml(file), file)
    assert (lora_config(config) is None) == (config.lora is None)
    check_arguments(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found nothing"),
        ("- model", r"found \['model'\]"),
        ("model: a\n\tdata: b", "line 2: not valid YAML.*not tabs"),
        ("data: rows.jsonl", "'model' is missing"),
        ("model: a", "'data' is missing"),
        ("model: a\ndata: nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        (HEAD + "model: b", "line 3.*'model' is given twice"),
        (HEAD + "max_lenght: 8", "'max_lenght'. Did you mean 'max_length'"),
        (HEAD + "learning_rate: 1e-5", "'learning_rate'.*under training"),
        (HEAD + "max_length: long", "max_length must be a whole number, not 'long'"),
        (HEAD + "max_length: true", "whole number, not True"),
        (HEAD + "max_length: 1", "at least 2, not 1"),
        (HEAD + "patch: 'false'", "true or false, not 'false'"),
        (HEAD + "dtype: bf16", "'bfloat16'.*not 'bf16'"),
        (HEAD + "dtype: float16", "fp16: true"),
        (HEAD + "graphs: true\nunpad: false", "needs both patch and unpad"),
        (HEAD + "memory: 22GiB\ntraining: {gradient_checkpointing: true}", "cannot be combined with gradient_check"),
        (HEAD + "memory: 22", 'for gigabytes, write "22GiB"'),
        (HEAD + "dpo: {beta: 1}", "Add `task: dpo`"),
        (HEAD + "graphs: always", "graphs must be 'auto' or true or false, not 'always'"),
        (HEAD + "precision: bf16", "'fp8'.*not 'bf16'"),
        (HEAD + "precision: fp8\npatch: false", "`patch: false` switches off"),
        (HEAD + "precision: fp8\ntraining: {label_smoothing_factor: 0.1}", "label_smoothing_factor 0.1"),
        (HEAD + "eval_fraction: 10", "below 1, not 10"),
        (HEAD + "eval_fraction: 0.1\neval_data: rows.jsonl", "not both"),
        (HEAD + "fim: {rat: 1}", "fim: unknown key 'rat'. Did you mean 'rate'"),
        (HEAD + "fim: {rate: 50}", "rate must be from 0 to 1, not 50"),
        (HEAD + "fim: {family: starcoder}", "Did you mean 'starcoder2'"),
        (HEAD + "fim: true", "fim must be a mapping"),
        (HEAD + "columns: {content: txt}", "Did you mean 'text'"),
        (HEAD + "guard: {factor: 1}", "factor must be above 1, not 1"),
        (HEAD + "engine: zero4", "not 'zero4'"),
        (HEAD + "engine: fsdp", "needs a launcher"),
        (HEAD + "engine: ulysses\npacking: true", "would see each other"),
        (HEAD + "sequence_parallel: 2", "is for `engine: ulysses`"),
        (HEAD + "engine: zero3\ntraining: {deepspeed: {zero_optimization: {stage: 2}}}", "has stage 2"),
        (HEAD + "Model: b", "'model' is given twice"),
        ("model: a\ndata: typo/rows.jsonl.zst", "rows.jsonl.zst does not exist"),
        ("model: a\ndata: typo/rows.jsonl", "rows.jsonl does not exist"),
        (HEAD + "lora:", "lora is empty"),
        (HEAD + "lora: {lora_alpa: 8}", "lora: unknown key 'lora_alpa'. Did you mean 'lora_alpha'"),
        (HEAD + "lora: {r: 1.5}", "r must be a whole number, not 1.5"),
        (HEAD + "training: [a]", "training must be a mapping"),
        (HEAD + "training: {lerning_rate: 1}", "Did you mean 'learning_rate'"),
        (HEAD + "training: {learning_rate: fast}", "learning_rate must be a number, not 'fast'"),
        (HEAD + "training: {learning_rate: -1}", "at least 0, not -1"),
        (HEAD + "training: {per_device_train_batch_size: 0}", "above 0, not 0"),
        (HEAD + "training: {lr_scheduler_type: cosin}", "cosin is not a valid"),
        (HEAD + "training: {deepspeed: zero.json}", "zero.json does not exist"),
        (HEAD + "training: {use_liger_kernel: true}", "patch: false"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(InputError, match=message) as caught:
        read(text)
    assert "run.yaml" in str(caught.value)
