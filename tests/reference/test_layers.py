"""Each form of layer, and each dropout, against PyTorch in fp64 given the same draws."""

import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.layered_models import LAYERS, PROJECTIONS, layer_options, random_tensors, save_model
from support.programs import FULL, run
from support.results import checkpoint_weights, evaluate, update_metrics
from support.rows import count_targets, make_rows, sequences_of
from support.samples import byte_sample
from support.small_run import made_up_texts, metrics
from support.torch_layers import LayeredLlama
from support.torch_llama import load_llama, mean_loss, relative_error

LOGIT_TOLERANCE, LOSS_TOLERANCE = 1e-4, 1e-5  # absolute
GRADIENT_TOLERANCE, SPLIT_TOLERANCE = 1e-4, 1e-5  # relative to the tensor's norm
LENGTH, ROWS, SEED = 70, 6, 5
EVERY_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.2, "lora_dropout": 0.3}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """At these sizes more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return byte_sample(made_up_texts(60, 1), tmp_path_factory.mktemp("sample"))


def our_step(folder, layers, sample, layout, *options, lora_dropout=0, **config):
    model, output = save_model(folder / "model", random_tensors(layers), layers, **config), folder / "step.safetensors"
    batch = ["--data_path", sample.path, "--layout", layout, "--max_length", LENGTH, "--rows", ROWS]
    dropping = ["--seed", SEED, "--lora_dropout", lora_dropout]
    run("dump_step", "--checkpoint", model, *batch, *dropping, *options, "--threads", 1, "--output", output)
    step = load_file(output)
    return step.pop("logits"), step.pop("loss").item(), step


def frozen_names(layers, options=()):
    form = layers and layers["form"]
    names = set()
    for name, (outputs, inputs) in PROJECTIONS.items():
        parts = ["weight"] * (form in ("lora", "golore")) + ["lora_A"] * ("--freeze_a" in options)
        if "--dense_gradients" in options:
            parts = ["lora_A", "lora_B"]
        elif form == "golore":
            parts.append("lora_A" if outputs >= inputs else "lora_B")
        names |= {f"{name}.{part}" for part in parts}
    return names


def gradient_errors(ours, reference):
    """The trained scales count as one tensor, since one of them may be near 0 by chance."""
    scales = [name for name in ours if name.endswith(".scaling")]
    errors = {name: relative_error(ours[name], reference[name]) for name in ours if name not in scales}
    if scales:
        errors["scales"] = relative_error(*(np.concatenate([g[name] for name in scales]) for g in (ours, reference)))
    return errors


def check_gradients(ours, reference, tolerance):
    assert {name: error for name, error in gradient_errors(ours, reference).items() if not error <= tolerance} == {}


def check_step(form, sample, layout, folder, options=(), **rates):
    layers, rows = LAYERS[form], make_rows(sample.documents, layout, LENGTH)[:ROWS]
    logits, loss, gradients = our_step(folder, layers, sample, layout, *options, **rates)
    reference = LayeredLlama(random_tensors(layers), layers, SEED, **rates)
    expected_logits, undropped_loss = reference.logits_and_loss(rows)
    expected_loss, expected_gradients = reference.step(rows, LENGTH)

    assert np.abs(logits - expected_logits.numpy()).max() <= LOGIT_TOLERANCE
    assert loss == pytest.approx(expected_loss, abs=LOSS_TOLERANCE)
    assert (abs(loss - undropped_loss) > 10 * LOSS_TOLERANCE) == bool(rates)
    assert gradients.keys() == expected_gradients.keys() - frozen_names(layers, options)
    check_gradients(gradients, expected_gradients, GRADIENT_TOLERANCE)


VARIANTS = [(form, []) for form in LAYERS]
VARIANTS += [("sltrain", ["--freeze_a"]), ("lora-tanh", ["--freeze_a"]), ("golore", ["--dense_gradients"])]


@pytest.mark.quick
@pytest.mark.parametrize(("form", "options"), VARIANTS, ids=str)
def test_loss_and_gradients_under_every_dropout(form, options, sample, tmp_path):
    check_step(form, sample, "pack", tmp_path, options, **EVERY_DROPOUT)


@pytest.mark.quick
@pytest.mark.parametrize(("form", "options"), VARIANTS if FULL else [("low-rank", []), *VARIANTS[-2:]], ids=str)
def test_loss_and_gradients_without_dropout(form, options, sample, tmp_path):
    """Here the A factors of one input share a product."""
    check_step(form, sample, "pack", tmp_path, options)


@pytest.mark.parametrize(("name", "layout"), list(zip(EVERY_DROPOUT, ["pad", "stream", "pad"], strict=True)))
def test_each_dropout_alone(name, layout, sample, tmp_path):
    check_step("lora", sample, layout, tmp_path, **{name: 0.25})


@pytest.mark.parametrize("form", LAYERS if FULL else ["low-rank", "lora-tanh", "sltrain", "golore"])
def test_bf16_gradients_are_about_as_exact_as_autocast_s(form, sample, tmp_path):
    layers, rows = LAYERS[form], make_rows(sample.documents, "pack", LENGTH)[:ROWS]
    _, _, ours = our_step(tmp_path, layers, sample, "pack", "--dtype", "bfloat16", **EVERY_DROPOUT)
    reference = LayeredLlama(random_tensors(layers), layers, SEED, **EVERY_DROPOUT)
    _, exact = reference.step(rows, LENGTH)
    reference.model.zero_grad()
    reference.model.float()
    with torch.autocast("cpu", torch.bfloat16):
        _, autocast = reference.step(rows, LENGTH)
    errors, autocast_errors = gradient_errors(ours, exact), gradient_errors({k: autocast[k] for k in ours}, exact)
    ratios = [errors[name] / autocast_errors[name] for name in errors]
    assert np.median(ratios) < 1.5 and all(0.1 < ratio < 3 for ratio in ratios), ratios


def second_gradient(small, save_dir, ranks, **options):
    """Update 1 has a rate of 0, and with beta1 = 0 the first moment is the last gradient. The run resumes between."""
    options |= {"num_training_steps": 2, "warmup_steps": 1, "adam_beta1": 0, "grad_clipping": 0, "ranks": ranks}
    small.train(save_dir, **options, stop_after=1, status=75)
    small.train(save_dir, **options)
    gradients = {}
    for path in (save_dir / "model_2").glob("optimizer-*.h5"):
        with h5py.File(path) as file:
            gradients |= {name.removesuffix(".exp_avg"): file[name][()] for name in file if name.endswith(".exp_avg")}
    return update_metrics(save_dir)[1]["loss"], gradients


RAGGED, ONE_EMPTY = [2, 256, 3, 129, 17, 255, 64, 100], [40, 1]  # tokens in each row


@pytest.mark.parametrize(
    ("form", "rates", "lengths"),
    [("dense", {}, RAGGED), ("lora-tanh", EVERY_DROPOUT, RAGGED), ("sltrain", {"dropout": 0.1}, ONE_EMPTY)],
    ids=["dense", "dropout", "a rank without targets"],
)
def test_any_split_of_uneven_rows_gives_one_gradient(form, rates, lengths, small, tmp_path):
    """A mean of the micro-batches' means would overweight the short rows."""
    text = " ".join(made_up_texts(60, 2))
    sample = byte_sample([text[row : row + length - 1] for row, length in enumerate(2 * lengths)], tmp_path)
    layers, count = LAYERS[form], len(lengths)
    tensors = random_tensors(layers)
    reference = LayeredLlama(tensors, layers, SEED, **rates)
    expected_loss, expected = reference.step(make_rows(sample.documents, "pad", 256)[count:], 256, first_row=count)

    options = {"model_config": None, "init_from": save_model(tmp_path / "model", tensors, layers), "seed": SEED}
    options |= {"data_path": sample.path, "shuffle": "false", "max_length": 256, "total_batch_size": count}
    options |= layer_options(layers) | {name.replace("attention", "attn"): rate for name, rate in rates.items()}
    steps = [
        second_gradient(small, tmp_path / f"{ranks}-{batch_size}", ranks, batch_size=batch_size, **options)
        for ranks, batch_size in [(1, 8), (1, 1), (2, 1)]
    ]
    for loss, gradients in steps:
        assert loss == pytest.approx(expected_loss, abs=LOSS_TOLERANCE)
        assert gradients.keys() == expected.keys() - frozen_names(layers)
        check_gradients(gradients, expected, GRADIENT_TOLERANCE)
        check_gradients(gradients, steps[0][1], SPLIT_TOLERANCE)


@pytest.mark.quick
@pytest.mark.parametrize("form", LAYERS if FULL else ["low-rank", "lora-tanh", "sltrain", "golore"])
def test_a_checkpoint_scores_without_dropout_and_exports_as_a_stock_llama(form, small, sample, tmp_path):
    layers, save_dir, export = LAYERS[form], tmp_path / "run", tmp_path / "export"
    rows = make_rows(sample.documents, "pad", LENGTH)[:ROWS]
    targets = count_targets(rows)
    options = {"model_config": None, "init_from": save_model(tmp_path / "model", random_tensors(layers), layers)}
    options |= {"val_data_path": sample.path, "eval_max_tokens": targets, "max_length": LENGTH, "num_training_steps": 4}
    options |= {"dropout": 0.1, "attn_dropout": 0.2, "lora_dropout": 0.3 if layers else None}
    small.train(save_dir, **options, **layer_options(layers))
    run("lm-convert", save_dir, export)

    _, expected = LayeredLlama(checkpoint_weights(save_dir, 4), layers).logits_and_loss(rows)
    stock = load_llama(export)
    assert load_file(export / "model.safetensors").keys() == stock.state_dict().keys()
    losses = [evaluate(folder, sample.path, "pad", LENGTH, targets)["loss"] for folder in (save_dir, export)]
    losses += [mean_loss(stock, sequences_of(rows)), metrics(save_dir)[-1]["eval_loss"]]
    assert losses == pytest.approx(4 * [expected.item()], abs=LOSS_TOLERANCE)
