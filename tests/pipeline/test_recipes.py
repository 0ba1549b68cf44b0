"""Every recipe plans and trains, follows the setup that its paper shares with the others, and yields to other options.

test_former_defaults.py is what notices a change to any value of a released recipe.
"""

import functools
import itertools
import json
import re
import shutil
import subprocess

import pytest
from support.programs import BUILD, ENVIRONMENT, FULL, ROOT, refused, run
from support.results import resolved_options, saved_settings
from support.sampling import sample
from support.small_run import CONFIG, metrics

RECIPES = ROOT / "configs" / "recipes"
FILES = {path.stem: json.loads(path.read_text()) for path in sorted(RECIPES.iterdir())}
SIZES = ["60m", "130m", "250m", "350m", "1b", "7b"]
# A paper's recipe is named METHOD_SIZE. The others hold a trainer's defaults.
SIZED = {name: tuple(name.rsplit("_", 1)) for name in FILES if name.rsplit("_", 1)[-1] in SIZES}


@functools.cache
def options_of(name):
    return resolved_options("--recipe", name, cwd="/")


def subset(options, names):
    return {name: options[name] for name in names}


def test_the_list_has_every_recipe_and_marks_those_with_guesses():
    lines = run("lm-train", "--list_recipes").stdout.splitlines()
    listed = {line.split()[0]: line.endswith("(has guesses)") for line in lines}
    assert listed == {name: "guessed" in file for name, file in FILES.items()}


@pytest.mark.parametrize("name", FILES)
def test_a_recipe_cites_its_source_and_has_a_model_of_its_size(name):
    assert "https://github.com/" in FILES[name]["source"] or "arXiv 2" in FILES[name]["source"]
    if name in SIZED:
        assert options_of(name)["model_config"] == str(ROOT / "configs" / f"llama_{SIZED[name][1]}.json")


@pytest.mark.parametrize("name", [name for name in FILES if name not in SIZED] + sample(SIZED, 5))
def test_a_recipe_can_be_planned(name):
    plan = json.loads(run("lm-train", "--recipe", name, "--plan", "--json", "--device", "cpu", cwd="/").stdout)
    assert plan["trainable_parameters"] > 0 and plan["total_batch_size"] == options_of(name)["total_batch_size"]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("galore_60m", {"lr": 0.01, "rank": 128, "galore_scale": 0.25, "update_proj_gap": 200, "warmup_steps": 1000}),
        ("galore_7b", {"lr": 0.005, "rank": 1024, "num_training_steps": 150_000, "grad_clipping": 1}),
        ("apollo_mini_60m", {"rank": 1, "scale_type": "tensor", "apollo_scale": 128}),
        ("adamw_350m", {"lr": 1e-3, "adam_beta2": 0.99, "num_training_steps": 60_000, "grad_clipping": 0}),
        ("muon_1b", {"lr": 6e-3, "muon_lr": 6e-3, "muon_scaling": "original", "adam_beta2": 0.95}),
        ("soap_60m", {"lr": 2e-3, "adam_beta1": 0.9, "adam_beta2": 0.99, "precondition_frequency": 10}),
        ("came_350m", {"lr": 5e-4, "came_eps": 1e-6}),
        ("mars_350m", {"lr": 5e-3, "lr_1d": 5e-3, "adam_beta1": 0.95, "mars_gamma": 0.025}),
        ("scale_60m", {"lr": 1e-3, "lr_1d": 0.02, "num_training_steps": 11_000}),
        ("ldadam_350m", {"rank": 8, "num_training_steps": 55_000}),
        ("cola_60m", {"lr": 6e-3, "rank": 128, "warmup_steps": 2000, "cola_only_lr_act": False}),
        ("cola_1b", {"lr": 2e-3, "rank": 512, "grad_clipping": 0.5, "cola_only_lr_act": True}),
        ("sltrain_1b", {"rank": 512, "lora_alpha": 8, "sp_ratio": 0.03}),
        ("relora_250m", {"relora": 5000, "cycle_length": 5000, "max_length": 512, "total_batch_size": 1152}),
        ("smollama", {"total_batch_size": 1024, "max_length": 512, "eval_max_tokens": 100 * 64 * 512}),
    ],
)
def test_some_published_values(name, published):
    assert subset(options_of(name), published) == published


def test_the_papers_share_one_batch_so_that_their_methods_can_be_compared():
    """Only ReLoRA's two recipes at 250M and Cautious AdamW's example come from another setup."""
    shared = {"layout": "pad", "max_length": 256, "total_batch_size": 512, "min_lr_ratio": 0.1}
    others = {name for name in SIZED if subset(options_of(name), shared) != shared}
    assert others == {"relora_250m", "relora_warm_start_250m", "cautious_60m"}


def test_weight_decay_spares_norms_and_embeddings_unless_the_authors_decay_them():
    decaying = {name for name in SIZED if options_of(name)["weight_decay"] > 0}
    everywhere = {name for name in decaying if "param_group" not in FILES[name]["options"]}
    assert {SIZED[name][0] for name in everywhere} == {"cola"}
    for name in decaying - everywhere:
        assert options_of(name)["param_group"] == ["norm|embed_tokens weight_decay=0"], name


def test_a_recipe_that_borrows_from_another_size_says_that_its_learning_rates_are_guesses():
    borrowing = [file for name, file in FILES.items() if "350M" in file["source"] and not name.endswith("_350m")]
    assert borrowing
    for file in borrowing:
        assert {"lr", "muon_lr", "lr_1d"} & set(file["options"]) <= set(file["guessed"]), file["summary"]


def test_a_larger_model_keeps_the_method_and_has_no_lower_rank_or_higher_learning_rate():
    """SPAM's authors raise the learning rate at 1B."""
    by_size = sorted(SIZED, key=lambda name: (SIZED[name][0], SIZES.index(SIZED[name][1])))
    pairs = [(a, b) for a, b in itertools.pairwise(by_size) if SIZED[a][0] == SIZED[b][0] and "250m" not in a + b]
    assert pairs
    for smaller, larger in pairs:
        before, after = options_of(smaller), options_of(larger)
        method = ["optimizer", "peft_model", "scheduler"]
        assert subset(after, method) == subset(before, method), larger
        assert after["rank"] >= before["rank"] and (after["lr"] <= before["lr"] or larger == "spam_1b"), larger


@pytest.mark.parametrize("name", [name for name in SIZED if FULL or name.endswith(("_60m", "spam_130m"))])
def test_a_recipe_trains_another_model_and_sets_nothing_in_vain(small, tmp_path, name):
    rank = ["--rank", 4] if "rank" in FILES[name]["options"] else []
    sizes = ["--model_config", small.config, "--max_length", 32, "--total_batch_size", 4, "--num_training_steps", 2]
    log = run("lm-train", "--recipe", name, "--data_path", small.dataset, "--save_dir", tmp_path, *sizes, *rank).stderr
    assert len(metrics(tmp_path)) == 2 and "has no effect" not in log
    assert bool(re.search(r"--lr \S+ is a guess", log)) == ("lr" in FILES[name].get("guessed", ()))


def test_saved_settings_replay_a_recipes_run(small, tmp_path):
    """The recipe is a user's own, and is gone by the time of the replay, which runs in another folder."""
    (tmp_path / "mine").mkdir()
    shutil.copy(small.config, tmp_path / "tiny.json")
    recipe = json.loads((RECIPES / "relora_60m.json").read_text())
    recipe["options"] |= {"model_config": "../tiny.json", "num_training_steps": 8, "warmup_steps": 2, "rank": 4}
    (tmp_path / "mine" / "short.json").write_text(json.dumps(recipe))
    typed = ["--max_length", 32, "--total_batch_size", 6, "--relora", 4, "--cycle_length", 4, "--lr", 3e-3]
    typed += ["--grad_clipping", 1]
    typed += ["--data_path", small.dataset, "--save_dir", "first", "--threads", 1]
    log = run("lm-train", "--recipe", "mine/short.json", *typed, cwd=tmp_path).stderr
    assert log.count("is a guess") == 1 and "--lora_dropout 0.1 is a guess" in log and recipe["source"] in log
    assert saved_settings(tmp_path / "first")["recipe"] == {
        "name": "mine/short.json",
        "source": recipe["source"],
        "guessed": subset(recipe["guessed"], ["lora_dropout"]),
    }
    (tmp_path / "mine" / "short.json").unlink()
    run("lm-train", "--config", tmp_path / "first" / "settings.json", "--save_dir", tmp_path / "again", cwd="/")
    first, again = (metrics(tmp_path / name) for name in ("first", "again"))
    assert first == again and first[-1]["n_lora_restarts"] == 1


@pytest.mark.parametrize(
    ("words", "config", "expected"),
    [
        ("galore_60m --lr 0.5", {"lr": 0.2, "rank": 8}, {"lr": 0.5, "rank": 8, "galore_scale": 0.25}),
        ("GaLore-60M --batch_size 7", {}, {"batch_size": 7, "total_batch_size": 512}),
        ("galore_60m --batch_size 7 --gradient_accumulation 3", {}, {"total_batch_size": 21}),
        ("galore_60m --init_from a", {}, {"model_config": None, "init_from": "a"}),
        (
            "argonne --continue_from a",
            {"init_from": "b"},
            {"model_config": None, "vocab_size": None, "init_from": None},
        ),
        ("argonne --model_config a", {}, {"model_config": "a", "vocab_size": None}),
        ("argonne --num_training_steps 5", {}, {"max_epochs": None}),
        ("argonne --num_training_steps 5", {"max_epochs": 2}, {"max_epochs": 2}),
        ("smollama --total_batch_size 2048", {}, {"total_batch_size": 4}),
        ("smollama --max_length 128", {}, {"total_batch_size": 4096}),
        ("smollama --max_length 128 --total_batch_size 8", {}, {"total_batch_size": 8}),
        ("galore_60m --block_size 128", {}, {"max_length": 128, "total_batch_size": 512}),
    ],
)
def test_the_command_line_beats_the_config_which_beats_the_recipe(tmp_path, words, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        subset(resolved_options("--config", tmp_path / "config.json", "--recipe", *words.split()), expected) == expected
    )


def test_a_recipe_takes_the_model_that_it_starts_from(small, finished, tmp_path):
    words = ["--recipe", "galore_60m", "--data_path", small.dataset, "--total_batch_size", 3, "--max_length", 32]
    run("lm-train", *words, "--init_from", finished, "--stop_after", 1, "--save_dir", tmp_path, ranks=2, status=75)
    assert subset(json.loads((tmp_path / "model_1" / "config.json").read_text()), CONFIG) == CONFIG


def test_an_installed_program_finds_the_recipes_of_its_prefix(tmp_path):
    (tmp_path / "bin").mkdir()
    words = [shutil.copy(BUILD / "bin" / "lm-train", tmp_path / "bin"), "--recipe", "galore_60m", "--print_options"]
    configs = tmp_path / "share" / "lmsuite" / "configs"
    alone = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT)
    assert alone.returncode == 2 and f"{configs}/recipes: No such" in alone.stderr
    shutil.copytree(ROOT / "configs", configs)
    installed = json.loads(subprocess.check_output(words, env=ENVIRONMENT))
    assert installed["model_config"] == str(configs / "llama_60m.json")


def test_a_stock_model_is_found_by_name_unless_a_file_has_that_name(tmp_path):
    def found(*words):
        return resolved_options(*words, "--total_batch_size=8", cwd=tmp_path)["model_config"]

    (tmp_path / "options.json").write_text('{"options": {"model_config": "llama_9m"}}')
    ways = [("--model_config", "llama_9m"), ("--config", "options.json"), ("--recipe", "options.json")]
    assert [found(*way) for way in ways] == [str(ROOT / "configs/llama_9m.json")] * 3
    (tmp_path / "llama_9m").mkdir()  # such as a run's folder
    assert found(*ways[0]) == str(ROOT / "configs/llama_9m.json")
    (tmp_path / "llama_9m").rmdir()
    (tmp_path / "llama_9m").write_text("{}")
    assert [found(*way) for way in ways] == ["llama_9m", "llama_9m", str(tmp_path / "llama_9m")]
    assert found("--model_config", "llama_9m.json") == "llama_9m.json"


@pytest.mark.parametrize(
    ("name", "saying"),
    [
        ("galor_60m", "did you mean galore_60m?"),
        ("something", "none; --list_recipes"),
        ("no/such.json", "No such file"),
    ],
)
def test_an_unknown_recipe(name, saying):
    refused("lm-train", "--recipe", name, saying=[name, saying])


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        ({"options": {"ranc": 3}}, "did you mean --rank"),
        ({"recipe": "galore_60m"}, "--config"),
        ({"guessed": {"lr": "why"}, "options": {"rank": 3}}, "guessed.lr"),
        ({"lr": 1, "options": {"rank": 3}}, "move it inside"),
        ({"lr": 1, "max_lr": 2}, "twice"),
    ],
)
def test_a_bad_recipe(tmp_path, content, saying):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps(content))
    refused("lm-train", "--recipe", path, saying=[path, saying])
