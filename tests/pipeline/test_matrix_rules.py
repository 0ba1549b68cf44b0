"""Adam-mini, MARS, SCALE, NorMuon and LDAdam choose a rule by a tensor's kind, in every family and form of layer."""

import json

import numpy as np
import pytest
from support.families import family_model
from support.methods import LAYER_FORMS, options_of
from support.programs import FULL, run
from support.results import checkpoint_state, checkpoint_weights, update_metrics

NAMES = ["adam_mini", "mars", "scale", "normuon", "ldadam"]
FORMS = [form for form in LAYER_FORMS if form not in ("full-rank", "golore")]
FACTORED = [(name, form) for i, name in enumerate(NAMES) for j, form in enumerate(FORMS) if FULL or i == j]
QWEN3 = family_model("qwen3", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, hidden_size=20)
ATTENTION = "model.layers.0.self_attn."


@pytest.fixture
def train(small, tmp_path):
    def three_steps(name, label="run", **options):
        small.train(tmp_path / label, **options_of(name, tmp_path, num_training_steps=3, **options))
        return tmp_path / label

    return three_steps


@pytest.mark.parametrize(("name", "form"), FACTORED)
def test_every_trained_tensor_of_a_factored_model_moves(name, form, train):
    family = family_model("olmo2" if NAMES.index(name) % 2 else "qwen3", num_hidden_layers=1)
    save_dir = train(name, model=family, warmup_steps=0, save_every=1, peft_model=form, rank=5)
    first, last = (checkpoint_weights(save_dir, step) for step in (1, 3))
    trained = checkpoint_state(save_dir, 3)
    assert any("lora_A" in p for p in trained) and any("q_norm" in p for p in trained)
    assert [p for p in trained if not np.isfinite(last[p]).all() or (first[p] == last[p]).all()] == []


def test_adam_mini_has_a_second_moment_for_each_head_whatever_its_size(train):
    state = checkpoint_state(train("adam_mini", model=QWEN3), 3)
    counts = {"q_proj": 4, "k_proj": 2, "v_proj": 2 * QWEN3["head_dim"], "o_proj": 20, "q_norm": 1}
    assert {module: state[f"{ATTENTION}{module}.weight"]["exp_avg_sq_mean"].size for module in counts} == counts
    assert state[f"{ATTENTION}q_proj.bias"]["exp_avg_sq"].size == 4 * QWEN3["head_dim"]


def test_adam_mini_decays_neither_norm_weights_nor_biases(train):
    """Step 1 has a learning rate of 0, so both runs have the same gradient in step 2."""
    runs = (train("adam_mini", str(decay), model=QWEN3, weight_decay=decay, save_every=1) for decay in (0, 5))
    plain, decayed = (checkpoint_weights(save_dir, 2) for save_dir in runs)
    assert {p for p in plain if (plain[p] == decayed[p]).all()} == {p for p in plain if plain[p].ndim == 1}


def test_a_groups_weight_decay_replaces_that_of_marss_vectors(train):
    by_group = checkpoint_weights(train("mars", "group", param_group="norm weight_decay=3"), 3)
    by_flag = checkpoint_weights(train("mars", "flag", weight_decay_1d=3), 3)
    np.testing.assert_equal(by_group, by_flag)


@pytest.mark.parametrize("name", ["adam_mini", "mars", "scale"])
def test_an_embedding_that_is_no_target_takes_adams_step(name, train):
    state = checkpoint_state(train(name, param_group="embed_tokens target=false"), 3)
    assert state["model.embed_tokens.weight"].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_ldadams_basis_leaves_nothing_in_the_padding_of_the_gradient(train):
    """The basis is kept in the gradient's memory, and at this rank it covers the padding after a row of 20."""
    ours, adamws = (update_metrics(train(name, name, model=QWEN3, rank=16, lr=1e-30)) for name in ("ldadam", "adamw"))
    assert [line["gradnorm"] for line in ours] == [line["gradnorm"] for line in adamws]


def test_ldadam_refuses_a_rank_above_a_targets_smaller_side(small, tmp_path):
    options = options_of("ldadam", tmp_path, peft_model="lora", opt_rank=6)
    message = small.train(tmp_path / "run", **options, status=2).stderr
    assert "--opt_rank 6" in message and "lora_" in message and "give at most 5" in message


AUTHORS_DEFAULTS = {
    "adamw": {},
    "lion": {"adam_beta2": 0.99, "adam_eps": None},
    "came": {"adam_eps": None},
    "cautious_adamw": {"lr": 1e-3, "adam_eps": 1e-6},
    "ademamix": {"lr": 1e-3},
    "schedule_free_adamw": {"lr": 2.5e-3},
    "adam_mini": {"lr": 1e-3},
    "mars": {"lr": 3e-3, "adam_beta1": 0.95, "adam_beta2": 0.99},
    "scale": {"lr": 1e-3, "beta1": 0.9},
    "soap": {"lr": 3e-3, "adam_beta1": 0.95, "adam_beta2": 0.95, "weight_decay": 0.01},
    "normuon": {"lr": 3e-4, "adam_beta2": 0.95, "adam_eps": 1e-10},
    "ldadam": {"lr": 1e-3, "adam_beta1": 0.908, "adam_beta2": 0.99, "rank": 16},
}
PLAIN_DEFAULTS = {"lr": 1e-4, "weight_decay": 0, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
PLAIN_DEFAULTS |= {"beta1": 0, "rank": 32}


def printed_options(*words):
    return json.loads(run("lm-train", *words, "--print_options").stdout)


@pytest.mark.parametrize("source", ["adamw", "soap", "scale"])
def test_the_defaults_are_the_authors_in_a_replay_of_another_optimizers_run(source, train):
    settings = train(source, lr=None, weight_decay=None, adam_eps=None) / "settings.json"
    for name, own in AUTHORS_DEFAULTS.items():
        options = printed_options("--config", settings, "--optimizer", name)
        assert {key: options[key] for key in PLAIN_DEFAULTS} == PLAIN_DEFAULTS | own, name


def test_stated_values_and_the_factors_rank_win_over_the_authors_defaults(train):
    settings = train("adamw", lr=1e-4, weight_decay=0, adam_beta2=0.999) / "settings.json"
    options = printed_options("--config", settings, "--optimizer", "soap")
    assert [options[key] for key in ("lr", "weight_decay", "adam_beta1", "adam_beta2")] == [1e-4, 0, 0.95, 0.999]
    assert printed_options("--config", settings, "--optimizer", "ldadam", "--peft_model", "lora")["rank"] == 32


def test_min_lr_is_a_share_of_the_optimizers_own_learning_rate(small):
    words = small.arguments(None, {"lr": None, "optimizer": "soap", "min_lr": 6e-4})
    assert printed_options(*words)["min_lr_ratio"] == pytest.approx(0.2)
