"""CoLA's layers against PyTorch in fp64, and what the programs do with a model that cannot be merged."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.programs import refused, run
from support.results import checkpoint_weights, evaluate, resolved_options, saved_settings
from support.rows import count_targets, make_rows, sequences_of
from support.samples import byte_sample
from support.small_run import CONFIG, made_up_texts, metrics
from support.torch_forms import model_with_form, save_with_form
from support.torch_llama import logits_and_loss, mean_loss, relative_error

LENGTH, SEQUENCES = 70, 5


class Cola(torch.nn.Module):
    def __init__(self, dense, rank):
        super().__init__()
        self.lora_A = torch.nn.Parameter(torch.randn(rank, dense.in_features) * 1.5 * dense.in_features**-0.5)
        self.lora_B = torch.nn.Parameter(torch.randn(dense.out_features, rank) * 1.5 * rank**-0.5)
        self.bias = dense.bias

    def forward(self, x):
        return torch.nn.functional.linear(torch.nn.functional.silu(x @ self.lora_A.T), self.lora_B, self.bias)


def cola_model(folder, rank=6, only_lr_act=True, family="llama", is_stated=True, **keys):
    model = model_with_form(lambda dense: Cola(dense, rank), family, **keys)
    for block in model.model.layers if only_lr_act else []:
        block.mlp.act_fn = torch.nn.Identity()
    layers = {"form": "cola", "rank": rank, "cola_only_lr_act": only_lr_act}
    return model, save_with_form(folder, model, layers if is_stated else None)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return byte_sample(made_up_texts(60, 1), tmp_path_factory.mktemp("sample"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("rank", "only_lr_act", "family", "keys"),
    [
        (6, True, "llama", {}),
        (17, False, "llama", {"attention_bias": True, "mlp_bias": True, "rope_theta": 5, "tie_word_embeddings": True}),
        (1, True, "llama", {}),
        (5, True, "qwen3", {"head_dim": 6}),
        (48, False, "olmo2", {"intermediate_size": 33}),
    ],
)
def test_logits_gradients_and_the_score_equal_pytorch_s(rank, only_lr_act, family, keys, sample, tmp_path):
    model, folder = cola_model(tmp_path / "model", rank, only_lr_act, family, **keys)
    batch = ["--data_path", sample.path, "--layout", "pad", "--max_length", LENGTH, "--rows", SEQUENCES]
    run("dump_step", "--checkpoint", folder, *batch, "--threads", 1, "--output", tmp_path / "step")
    ours, rows = load_file(tmp_path / "step"), make_rows(sample.documents, "pad", LENGTH)[:SEQUENCES]
    logits, loss = logits_and_loss(model, sequences_of(rows))
    loss.backward()

    assert np.abs(ours.pop("logits") - logits.detach().numpy()).max() <= 1e-4
    assert ours.pop("loss").item() == pytest.approx(loss.item(), abs=1e-5)
    errors = {name: relative_error(ours.pop(name), value.grad.numpy()) for name, value in model.named_parameters()}
    assert not ours and {name: error for name, error in errors.items() if not error <= 1e-4} == {}
    score = evaluate(folder, sample.path, "pad", LENGTH, count_targets(rows))
    assert score["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("cola") / "run"
    validation = {"val_data_path": small.validation, "eval_max_tokens": 300}
    small.train(save_dir, peft_model="cola", cola_only_lr_act="false", save_every=1, num_training_steps=3, **validation)
    return save_dir


def test_a_new_model_has_a_quarter_of_the_width_and_the_authors_start(trained):
    """The first step has a learning rate of 0."""
    rank, weights = CONFIG["hidden_size"] // 4, checkpoint_weights(trained, 1)
    assert saved_settings(trained)["options"]["rank"] == rank
    scaled = []
    for name in (name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A")):
        a, b = weights[f"{name}.lora_A"], weights[f"{name}.lora_B"]
        assert a.shape[0] == b.shape[1] == rank and f"{name}.weight" not in weights
        scaled += [factor.ravel() * (rank * (b.shape[0] + a.shape[1])) ** 0.25 for factor in (a, b)]
    assert len(scaled) == 28 and np.concatenate(scaled).std() == pytest.approx(1, abs=0.03)


def test_printed_options_and_a_replay_leave_the_rank_to_the_model(trained, small, tmp_path):
    assert resolved_options(*small.arguments(None, {"peft_model": "cola"}))["rank"] is None
    wider = tmp_path / "wider.json"
    wider.write_text(json.dumps(CONFIG | {"hidden_size": 48}))
    run("lm-train", "--config", trained / "settings.json", "--model_config", wider, "--save_dir", tmp_path / "run")
    assert saved_settings(tmp_path / "run")["options"]["rank"] == 12


def test_lm_eval_scores_a_checkpoint_as_the_run_did(trained, small):
    score = evaluate(trained, small.validation, "pad", 48, 300, "--threads", 1)
    assert score["loss"] == pytest.approx(metrics(trained)[-1]["eval_loss"], abs=2e-6)


def test_generation_with_the_kv_cache_is_greedy_decoding(trained, tmp_path):
    model, folder = cola_model(tmp_path / "model")
    for path in (trained / "model_3").glob("*token*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    options = ["--prompt", "the rank", "--max_new_tokens", 12, "--temperature", 0, "--ignore_eos", "--json"]
    answer = json.loads(run("lm-eval", "generate", "--checkpoint", folder, *options).stdout)
    ids = torch.tensor([answer["prompt_ids"] + answer["ids"]])
    assert model(ids).logits[0, -13:-1].argmax(-1).tolist() == answer["ids"]


def test_lm_convert_refuses_with_the_reason_and_writes_nothing(trained, tmp_path):
    refused("lm-convert", trained, tmp_path / "export", saying=["cola layers cannot be merged", "silu", "lm-eval"])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({}, "cannot be merged"),
        ({"peft_model": "lora"}, "cannot be merged"),
        ({"peft_model": "low-rank", "rank": 10}, "no W"),
        ({"peft_model": "cola"}, "no W"),
    ],
)
def test_only_the_same_function_starts_from_a_checkpoint(options, saying, trained, small, tmp_path):
    flags = "--peft_model cola --rank 10 --cola_only_lr_act false"
    small.refuse(tmp_path / "run", [saying, flags], model_config=None, init_from=trained, **options)


def test_a_resume_refuses_the_other_mlp(small, tmp_path):
    small.train(tmp_path, peft_model="cola", stop_after=1, status=75)
    small.refuse(tmp_path, ["--cola_only_lr_act true"], peft_model="cola", cola_only_lr_act="false")


def test_factors_whose_files_state_nothing_start_as_they_are(small, sample, tmp_path):
    model, folder = cola_model(tmp_path / "model", rank=10, is_stated=False)
    rows = make_rows(sample.documents, "pad", LENGTH)[:SEQUENCES]
    options = {"data_path": sample.path, "shuffle": "false", "max_length": LENGTH, "total_batch_size": SEQUENCES}
    small.train(tmp_path / "run", model_config=None, init_from=folder, peft_model="cola", **options)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(mean_loss(model, sequences_of(rows)), abs=1e-5)


def test_a_remedy_for_files_that_state_nothing_names_both_forms_that_fit(small, sample, tmp_path):
    _, folder = cola_model(tmp_path / "model", rank=10, is_stated=False)
    keys = ['{"form": "low-rank", "rank": 10, "scale"', '{"form": "cola", "rank": 10, "cola_only_lr_act": true}']
    refused("lm-eval", "--checkpoint", folder, "--data_path", sample.path, saying=keys)
    flags = ["--peft_model low-rank --rank 10", "--peft_model cola --rank 10"]
    small.refuse(tmp_path / "run", flags, model_config=None, init_from=folder, peft_model="cola", rank=5)


def test_its_flag_is_reported_as_unused_by_other_forms(small, tmp_path):
    log = small.train(tmp_path, cola_only_lr_act="false", num_training_steps=3).stderr
    assert "--cola_only_lr_act has no effect under --peft_model full-rank" in log
