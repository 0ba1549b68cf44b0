"""Command lines as the users of PEP, ReLoRA, Argonne and SmolLlama write them, at a small size."""

import json
import math
import shlex

import pytest
from support.programs import refused, run
from support.results import checkpoint_weights, resolved_options, saved_settings
from support.small_run import metrics


def train(line, **launch):
    return run("lm-train", *shlex.split(line), **launch).stderr


def without_effect(log):
    return {line.split()[1].removeprefix("--") for line in log.splitlines() if "has no effect" in line}


def rates(save_dir):
    return [line["lr"] for line in metrics(save_dir) if "lr" in line]


def test_pep(small, tmp_path):
    idle = """--workers 8 --single_gpu --use_hf_model --hf_dataset --no_slice --start_tokenizing_idx 0
        --grad_accu_steps 20 --precondition --precon_type norm
        --f_decay 0 --n_freq 10000 --fourier_scale 20 --gradient_control False --sweep_seed"""
    log = train(
        f"""--model_name galore --model_config {small.config} --dataset_path {small.dataset} --lr 0.01 --name test
        --peft_model galore --optimizer GaLore_AdamW --rank 8 --opt_rank -1 --galore_scale 0.25 --update_proj_gap 2
        --batch_size 2 --gradient_accumulation 2 --max_length 32 --num_training_steps 4 --warmup_steps 1 --seed 42
        --weight_decay 0 --dtype bf16 --eval_every 1000 --eval_at_begining --save_every 2 --keep_only_last_model
        --relora 500 --restart_warmup_steps 100 --adjust_step 0 --reset_optimizer_on_relora True --tags a,b
        --optimizer_random_pruning 0 --optimizer_magnitude_pruning 0 --wandb_project_name c4
        --activation_checkpointing --distributed_type fsdp {idle}""",
        cwd=tmp_path,
        ranks=2,
    )
    (save_dir,) = (tmp_path / "checkpoints").iterdir()
    assert save_dir.name.startswith("config-20") and f"is saved in checkpoints/{save_dir.name}" in log
    assert [path.name for path in save_dir.glob("model_*")] == ["model_4"]
    assert without_effect(log) == {word[2:] for word in idle.split() if word.startswith("--")}
    options = saved_settings(save_dir)["options"]
    assert [options[name] for name in ("total_batch_size", "activation_checkpointing", "sharding")] == [
        8,
        "block",
        "full",
    ]


def test_relora(small, finished, tmp_path):
    line = f"""--recipe relora --model_config {small.config} --data_path {small.dataset} --device cpu --lr 0.001
        --batch_size 2 --total_batch_size 4 --max_length 32 --warmup_steps 2 --train_ln --tags relora_debug,example"""
    log = train(f"{line} --num_training_steps 1 --save_dir {tmp_path}/dense")
    assert without_effect(log) == {"train_ln"} and "adamw on full-rank layers" in log

    line += " --use_peft --lora_r 4 --relora 4 --cycle_length 4"
    train(f"{line} --num_training_steps 1 --save_dir {tmp_path}/scratch")
    weights = checkpoint_weights(tmp_path / "scratch", 1)
    assert not weights["model.layers.0.mlp.up_proj.weight"].any() and weights["model.layers.0.mlp.up_proj.lora_B"].all()

    train(f"{line} --num_training_steps 20 --continue_from {finished}/model_12 --save_dir {tmp_path}/warm")
    assert [line["n_optimizer_resets"] for line in metrics(tmp_path / "warm")] == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("words", "form", "start"),
    [
        ("--use_peft", "low-rank", "alone"),
        ("--use_peft --force_keep_original", "lora", "alone"),
        ("--use_peft True --relora 500", "relora", "alone"),
        ("--use_peft --continue_from a", "lora", "usual"),
        ("--use_peft --relora 9 --warmed_up_model a", "relora", "usual"),
    ],
)
def test_the_layers_that_use_peft_gives(words, form, start):
    options = resolved_options("--recipe", "relora", *words.split())
    names = ["peft_model", "factor_init", "rank", "lora_alpha", "lora_dropout", "relora_reset"]
    assert [options[name] for name in names] == [form, start, 128, 32, 0.1, "all"]


def test_argonne(small, tmp_path):
    """Its second stage has new data and the same folder, and is stopped once."""
    line = f"""--recipe argonne --embeddings_dims 28 --no_of_decoder_layers 1 --tokenizer_path bytes
        --checkpoint_dir {tmp_path} --lr 4e-4 --batch_size 2 --total_batch_size 256 --block_size 32 --precision fp32
        --flash_attention 1 --weight_decay 0.1 --adam_beta1 0.9 --adam_beta2 0.95 --grad_clip 0.4 --warmup_steps 2
        --schedule cosine --min_lr_ratio 0.2 --checkpoint_interval 1800 --max_epochs 1 --torch_compile 1
        --torch_compile_mode default --gradient_checkpointing 0 --wall_time 0"""

    def stage(tokens):
        updates = ((tokens.stat().st_size - 1024) // 2 - 1) // 256
        decay = [max(0.2, (1 + math.cos(math.pi * s / (updates - 2))) / 2) for s in range(updates - 2)]
        return [4e-4 * factor for factor in [0, 0.5, *decay]]

    log = train(f"{line} --data_path {small.validation} --reset_schedule 0")
    assert without_effect(log) == {"flash_attention", "torch_compile", "torch_compile_mode"}
    first = len(stage(small.validation))
    config = json.loads((tmp_path / f"model_{first}" / "config.json").read_text())
    assert (config["vocab_size"], config["num_key_value_heads"], config["tie_word_embeddings"]) == (257, 7, True)

    refused("lm-train", *shlex.split(line), "--data_path", small.tokens, saying=["other data"])
    train(f"{line} --data_path {small.tokens} --reset_schedule 1 --stop_after {first + 3}", status=75)
    assert "resuming" in train(f"{line} --data_path {small.tokens} --reset_schedule 1")
    assert rates(tmp_path) == pytest.approx(stage(small.validation) + stage(small.tokens))

    run("lm-train", "--config", tmp_path / "settings.json", "--save_dir", tmp_path / "replay")
    assert metrics(tmp_path / "replay") == metrics(tmp_path)[first:]


def test_smollama(small, tmp_path):
    log = train(
        f"""--recipe smollama --data_path {small.dataset} --val_data_path {small.validation} --epochs 4 --val_epochs 2
        --block_size 32 --batch_size 64 --micro_batch_size 2 --total_batch_size 128 --gradient_accumulation_steps 2
        --total_iters 6 --warmup_iters 1 --lr_decay_iters 4 --max_lr 6e-4 --min_lr 2e-4 --beta_1 0.8 --beta_2 0.9
        --eps 1e-6 --weight_decay_optim 0.05 --clip 0.5 --dtype bfloat16 --device cpu --dropout 0.2 --attn_dropout 0.3
        --prompt 'Once upon a time' --save_checkpoint_dir {tmp_path}/run --save_checkpoint_iter 4 --eval_iters 3
        --eval_check 2 --embeddings_dims 32 --no_of_heads 4 --no_kv_heads 2 --no_of_decoder_layers 1 --vocab_size 300"""
    )
    assert without_effect(log) == {"val_epochs"}
    assert 'step 4: sample "Once upon a time' in log
    assert rates(tmp_path / "run") == pytest.approx([3e-4, 6e-4, 5e-4, 3e-4, 2e-4, 2e-4])
    assert [line["update_step"] for line in metrics(tmp_path / "run") if "eval_loss" in line] == [3, 6]
    options = saved_settings(tmp_path / "run")["options"]
    names = ["batch_size", "total_batch_size", "eval_max_tokens", "adam_beta1", "adam_beta2", "adam_eps"]
    names += ["weight_decay", "grad_clipping", "max_epochs"]
    assert [options[name] for name in names] == [2, 4, 128, 0.8, 0.9, 1e-6, 0.05, 0.5, 4]
    config = json.loads((tmp_path / "run" / "model_4" / "config.json").read_text())
    keys = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    keys += ["num_hidden_layers", "vocab_size", "dropout", "attention_dropout"]
    assert [config[key] for key in keys] == [32, 85, 4, 2, 16, 1, 300, 0.2, 0.3]

    run("lm-train", "--config", tmp_path / "run" / "settings.json", "--save_dir", tmp_path / "replay")
    assert metrics(tmp_path / "replay") == metrics(tmp_path / "run")


def test_further_spellings():
    words = "--resume_from a --batch_size 1 --alpha 0.5 --DeltaT 7 --precision fp16 --device cuda:0"
    options = resolved_options(*words.split())
    names = ["continue_from", "galore_scale", "update_gap", "dtype", "device"]
    assert [options[name] for name in names] == ["a", 0.5, 7, "float16", "cuda"]


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"block_size": 48}, ["--block_size and --max_length"]),
        ({"block_size": 48, "max_length": None}, ["--total_batch_size", "counts tokens"]),
        ({"min_lr": 0.1, "workers": 2}, ["--min_lr", "0.003"]),
        ({"use_peft": True, "peft_model": "sltrain"}, ["--use_peft and --peft_model"]),
        ({"precision": "int8"}, ["--precision", "bfloat16"]),
        ({"no_of_heads": 3}, ["--no_of_heads", "does not divide"]),
        ({"total_iter": 3}, ["did you mean --total_iters"]),
    ],
)
def test_what_cannot_be_honoured_is_refused(small, tmp_path, changes, saying):
    small.refuse(tmp_path, saying, **changes)
