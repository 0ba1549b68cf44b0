"""Command lines in the manner of the methods' authors' scripts run with their meaning, or are refused for a reason."""

import shlex

import pytest
from support.programs import refused, run
from support.results import resolved_options, saved_settings
from support.small_run import metrics

MODEL = "--model_config llama_9m --batch_size 2"
LORO = """--optimizer loro_adamw --loro_scope all --loro_type loro --loro_init xavier --loro_lr_scaler -1
    --loro_refresh all --loro_freq 3 --loro_refresh_freq 3"""
LORO_RAMPS = "--scheduler cosine_restart --cosine_restart_freq 3"

RELORA_YAML = """# A comment, and Pythia on Megatron's data, which the command line has to replace.
megatron_dataset_config: pile.yaml
model_name_or_path: someone/pythia
model_revision: step7
autoresume: true
use_peft: yes
lora_r: 4
relora: 4  # another comment
restart_warmup_steps: 1
reset_optimizer_on_relora: false
optimizer_magnitude_pruning: 0.5
optimizer: adam
weight_decay: 0.02
lr: 3e-3
scheduler: cosine_restarts
warmup_steps: 2
num_training_steps: 1_2
max_length: 32
total_batch_size: 4
distributed_type: ddp
quantize: null
skip_batches: !!set {}
tags: [one, two]
comment: "Does: it work?"
"""


def subset(options, names):
    return {name: options[name] for name in names}


def train(small, save_dir, line, **launch):
    common = f"--model_config {small.config} --data_path {small.dataset} --save_dir {save_dir} --threads 1"
    sizes = "--batch_size 2 --total_batch_size 4 --max_length 32 --num_training_steps 6 --warmup_steps 2 --lr 0.003"
    return run("lm-train", *shlex.split(f"{common} {sizes} {line}"), **launch).stderr


# fmt: off
MEANINGS = [
    ("--optimizer apollo_adamw --project c4 --entity lab --unset_wandb --restore_optimizer --beta1 0.8 --beta2 0.9",
     {"wandb_project_name": "c4", "adam_beta1": 0.8, "adam_beta2": 0.9, "beta1": 0}),
    ("--optimizer apollo --apollo_scale 2", {"optimizer": "apollo_adamw", "apollo_scale": 2}),
    ("--optimizer sgd --beta1 0.8 --beta2 0.9", {"beta1": 0.8, "adam_beta1": 0.9}),
    ("--continue_from runs/a --resume_step 40", {"continue_from": "runs/a/model_40"}),
    ("--optimizer SPAM --warmup_steps 70 --update_proj_gap 9 --model_type llama",
     {"optimizer": "spam_adamw", "warmup_epoch": 70, "update_gap": 9, "update_proj_gap": 50}),
    ("--optimizer SPAM --warmup_steps 70 --warmup_epoch 5", {"warmup_epoch": 5}),
    ("--optimizer spam_adamw --warmup_steps 70", {"warmup_epoch": 150}),
    ("--recipe spam_130m --warmup_steps 70", {"warmup_epoch": 70}),
    ("--recipe spam_130m --optimizer spam_adamw", {"warmup_epoch": 1000}),
    ("--continue_from runs/a/ --save_dir runs/a", {"continue_from": None}),
    ("--optimizer stablespam --update_proj_gap 9 --weight_bits 4 --simulation",
     {"optimizer": "stable_spam_adamw", "update_gap": 9}),
    ("--peft_model full", {"peft_model": "full-rank"}),
    (f"{LORO} {LORO_RAMPS} --loro_attn_rank 8 --loro_mlp_rank 8",
     {"optimizer": "loro_optimizer", "peft_model": "low-rank", "rank": 8, "lora_alpha": 8, "loro_period": 3,
      "scheduler": "cosine_loro", "lr_adjust_steps": 0, "factor_init": "xavier"}),
    (f"{LORO} {LORO_RAMPS} --lr_adjust_steps -20", {"rank": 128, "lr_adjust_steps": -20}),
    ("--base_dir c4 --autoresume True --optimizer golore_adamw --scale 2",
     {"grad_clipping": 1, "max_length": 512, "rank": 128, "rand_ratio": 2, "galore_scale": 2}),
    ("--optimizer adamw --use_peft True --Golore --rand_ratio 0.5",
     {"optimizer": "golore_adamw", "peft_model": "golore", "rand_ratio": 0.5, "grad_clipping": 1}),
    ("--optimizer adamw8bit --use_peft True --Golore", {"optimizer": "golore_adamw8bit", "rand_ratio": 2}),
    ("--use_peft True --Relora --rank 8 --scale 0.5 --update_proj_gap 7",
     {"peft_model": "relora", "relora": 7, "lora_alpha": 4, "reset_optimizer_on_relora": False, "lora_dropout": 0}),
    ("--clip_grad_norm 0.5", {"grad_clipping": 0.5}),
    ("--recipe relora_torchrun --optimizer Adam",
     {"optimizer": "adamw", "peft_model": "full-rank", "grad_clipping": 1, "rank": 32, "layout": "stream"}),
    ("--recipe relora_torchrun --optimizer adam_zero --distributed_type ddp --use_peft --relora 30",
     {"optimizer": "adamw", "sharding": "optimizer", "peft_model": "relora", "cycle_length": 30, "rank": 128,
      "lora_dropout": 0.1, "relora_reset": "factors", "factor_init": "usual"}),
    ("--optimizer adam", {"optimizer": "adam", "grad_clipping": 0}),
]
REFUSALS = [
    ("--optimizer q_apollo", ["q_apollo", "int8"]),
    ("--optimizer stablespam --fp4", ["--fp4", "quantized"]),
    ("--quantize 4bit", ["--quantize", "quantized"]),
    ("--resume_step 4", ["--resume_step", "--continue_from"]),
    ("--beta2 0.9 --adam_beta2 0.8", ["--beta2", "--adam_beta2"]),
    ("--optimizer SPAM --update_proj_gap 4 --update_gap 5", ["--update_proj_gap", "--update_gap"]),
    ("--model_type pythia", ["--model_type", "llama"]),
    (f"{LORO} --loro_attn_rank 8", ["--loro_attn_rank 8", "--loro_mlp_rank 128"]),
    (f"{LORO} --cosine_restart_freq 4", ["--loro_freq", "--cosine_restart_freq"]),
    ("--optimizer loro_adamw --loro_scope all", ["--loro_refresh all"]),
    ("--loro_scope attn", ["--loro_scope", "all"]),
    ("--scheduler cosine_restart --cycle_length 5", ["--cosine_restart_freq", "cosine_restarts"]),
    ("--recipe golore --optimizer sgd", ["--optimizer sgd", "dampen"]),
    ("--optimizer golore_sgd --dampening 0", ["--dampening"]),
    ("--Golore", ["--use_peft"]),
    ("--keep_first_opt_rows 4", ["--keep_first_opt_rows", "pruning"]),
    ("--load_optimizer_state_on_resume False", ["--init_from"]),
]
# fmt: on


@pytest.mark.parametrize(("words", "expected"), MEANINGS)
def test_what_their_flags_mean(words, expected):
    assert subset(resolved_options(*f"{MODEL} {words}".split()), expected) == expected


@pytest.mark.parametrize(("words", "saying"), REFUSALS)
def test_what_is_refused(words, saying):
    refused("lm-train", *f"{MODEL} {words} --print_options".split(), saying=saying)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--optimizer SPAM --update_proj_gap 3",
            "--optimizer spam_adamw --update_gap 3 --warmup_epoch 2",
        ),
        (
            f"{LORO} {LORO_RAMPS} --loro_attn_rank 4 --loro_mlp_rank 4 --lr_adjust_steps -2",
            "--optimizer loro_optimizer --peft_model low-rank --rank 4 --loro_period 3 --scheduler cosine_loro",
        ),
        (
            "--use_peft True --Golore --rank 4 --update_proj_gap 2 --rand_ratio 0.5",
            "--optimizer golore_adamw --peft_model golore --rank 4 --update_proj_gap 2 --rand_ratio 0.5 "
            "--grad_clipping 1",
        ),
    ],
)
def test_their_command_trains_as_ours_does_and_sets_nothing_in_vain(small, tmp_path, theirs, ours):
    assert "has no effect" not in train(small, tmp_path / "theirs", theirs)
    train(small, tmp_path / "ours", ours)
    assert metrics(tmp_path / "theirs") == metrics(tmp_path / "ours")


def test_one_command_begins_and_resumes_a_run_that_continues_from_its_own_folder(small, tmp_path):
    line = f"--optimizer apollo_adamw --rank 4 --continue_from {tmp_path}/run --restore_optimizer"
    log = train(small, tmp_path / "run", f"{line} --project c4 --entity 'our lab' --stop_after 3", status=75)
    assert f"to upload the run: lm-wandb {tmp_path}/run" in log
    assert "resuming from" in train(small, tmp_path / "run", line)
    train(small, tmp_path / "whole", "--optimizer apollo_adamw --rank 4")
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")


def test_extra_steps_keep_the_last_learning_rate(small, tmp_path):
    train(small, tmp_path / "plain", "")
    train(small, tmp_path / "extra", "--num_extra_training_steps 3")
    plain, extra = metrics(tmp_path / "plain"), metrics(tmp_path / "extra")
    assert extra[:6] == plain and [line["lr"] for line in extra[6:]] == [plain[-1]["lr"]] * 3
    assert (tmp_path / "extra" / "model_9").is_dir()


def test_a_training_config(small, tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(RELORA_YAML)
    words = ["--training_config", path, "--save_dir", tmp_path / "run"]
    refused("lm-train", *words, saying=["--model_revision step7", "--init_from"])
    words += ["--model_config", small.config]
    refused("lm-train", *words, saying=["--megatron_dataset_config pile.yaml", "--data_path"])
    words += ["--data_path", small.dataset, "--threads", 1]
    run("lm-train", *words, "--stop_after", 6, status=75)
    run("lm-train", *words)
    expected = {"optimizer": "adamw", "peft_model": "relora", "rank": 4, "cycle_length": 4, "grad_clipping": 1}
    expected |= {"lr": 3e-3, "lora_dropout": 0.1, "tags": "one,two", "num_training_steps": 12, "seed": 0}
    assert subset(saved_settings(tmp_path / "run")["options"], expected) == expected
    assert metrics(tmp_path / "run")[-1]["n_optimizer_resets"] == 2

    plain = resolved_options(*words)
    assert resolved_options(*words, "--recipe", "relora") == plain
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(RELORA_YAML.replace("\n", "\r\n").encode(encoding))
        assert resolved_options(*words) == plain


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("", "one YAML document"),
        ("- lr", "one YAML document"),
        ("lr: 1\n---\nlr: 2", "one YAML document"),
        ("lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("rank: 1\nlora_r: 2", "twice"),
        ("lr: 1\n\trank: 2", "line 2"),
        ("optimizer:\n  lr: 1", "nesting"),
        pytest.param("lr: " + "[" * 100_000, "nesting", id="deep"),
        ("lr: &a 1\nmin_lr: *a", "alias"),
        ('name: "a\\0b"', "NUL"),
        ("lrr: 1", "did you mean --lr"),
    ],
)
def test_a_bad_training_config(tmp_path, text, saying):
    (tmp_path / "bad.yaml").write_text(text)
    refused("lm-train", "--training_config", tmp_path / "bad.yaml", saying=["bad.yaml", saying])
