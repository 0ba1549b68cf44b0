"""lm-eval gives transformers' losses, and the figures that follow from them."""

import json
import math
import shutil
from itertools import accumulate, chain

import numpy as np
import pytest
import torch
from support.programs import FULL, run
from support.published import hub_model
from support.questions import HELLASWAG, VARIANTS, choose, write_questions
from support.results import evaluate
from support.rows import count_targets, leading_rows, make_rows, sequences_of
from support.samples import bare_sample, byte_sample
from support.sampling import sample
from support.small_run import made_up_texts
from support.tokenizing import json_lines
from support.torch_llama import load_llama, mean_loss, random_llama
from tokenizers import Tokenizer

TOLERANCE = 1e-5
SIZES = {"hidden_size": 32, "intermediate_size": 70, "num_attention_heads": 2, "num_hidden_layers": 2}


def check_score(folder, sample, layout, length, targets):
    rows = leading_rows(make_rows(sample.documents, layout, length), targets)
    loss = mean_loss(load_llama(folder), sequences_of(rows))
    score = evaluate(folder, sample.path, layout, length, targets)
    assert score["tokens"] == count_targets(rows)
    assert score["loss"] == pytest.approx(loss, abs=TOLERANCE)
    assert score["perplexity"] == pytest.approx(math.exp(loss), rel=TOLERANCE)
    return loss


def score_of(folder, path, *options, **launch):
    return json.loads(run("lm-eval", "--checkpoint", folder, "--data_path", path, "--json", *options, **launch).stdout)


@torch.no_grad()
def target_losses(model, ids):
    logits = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").double().numpy()


def window_losses(model, ids, length, stride):
    losses = []
    while len(losses) < len(ids) - 1:
        last = min(len(ids) - 1, len(losses) + stride if losses else length)
        losses.extend(target_losses(model, ids[max(0, last - length) : last + 1])[len(losses) - last :])
    return losses


def standard_error(units):
    sums, counts = np.array([sum(unit) for unit in units]), np.array([len(unit) for unit in units])
    residuals = sums - sums.sum() / counts.sum() * counts
    return residuals.std(ddof=1) / math.sqrt(len(units)) / counts.mean()


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("byte_model")
    random_llama(vocab_size=257, **SIZES).save_pretrained(folder)
    return folder, load_llama(folder), byte_sample([*made_up_texts(55, 1), "naïve 日本語"], folder)


@pytest.mark.parametrize("layout", ["pad", "pack", "stream"])
def test_c4_in_each_layout(layout, t5_c4, tmp_path):
    random_llama(vocab_size=32100, **SIZES).save_pretrained(tmp_path)
    check_score(tmp_path, t5_c4, layout, length=256, targets=2000)


def test_a_trained_model_on_its_own_story(shared, tmp_path):
    folder = shared / "models/stories260K"
    story = json.loads((folder / "greedy_64.json").read_text())["ids"]
    sample = bare_sample(tmp_path / "story.bin", story)
    loss = check_score(folder, sample, "stream", length=len(story) - 1, targets=len(story) - 1)
    assert loss < 1, "the model must find its own greedy output likely"


def test_a_trained_model_over_its_whole_context(shared, tmp_path):
    folder = shared / "models/stories260K"
    story = json.loads((folder / "greedy_64.json").read_text())["ids"]
    check_score(folder, bare_sample(tmp_path / "stories.bin", story * 20), "stream", length=512, targets=1024)


@torch.no_grad()
def papers_loop(model, rows, batch_size, budget):
    """One rank of GaLore's evaluation: padded batches, a mean of their means, and a count of them that starts at 1."""
    means, seen = [], 0
    for first in range(0, len(rows), batch_size):
        if seen <= budget:
            batch = [torch.tensor(ids) for (ids,) in rows[first : first + batch_size]]
            labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
            means.append(model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss.item())
            seen += int((labels >= 0).sum())
    return sum(means) / (len(means) + 1), len(means)


@pytest.mark.parametrize("batch_size", sample([8, 5, 100], 3))
def test_the_legacy_figure_is_that_of_the_papers_loop(byte_model, batch_size):
    """Also where a batch ends exactly on the budget, where the loop stops first, and where the data runs out."""
    folder, model, data = byte_model
    rows = make_rows(data.documents, "pad", 24)
    two_batches = sum(len(ids) for (ids,) in rows[: 2 * batch_size])
    for budget in (two_batches, two_batches - 1, 10**7):
        loss, batches = papers_loop(model, rows, batch_size, budget)
        score = evaluate(folder, data.path, "pad", 24, budget, "--legacy_rows", batch_size)
        assert score["legacy_batches"] == batches and score["legacy_loss"] == pytest.approx(loss, abs=TOLERANCE)
        assert score["legacy_perplexity"] == pytest.approx(math.exp(loss), rel=TOLERANCE)
        counted = sequences_of(leading_rows(rows, budget))
        assert score["loss"] == pytest.approx(mean_loss(model, counted), abs=TOLERANCE)


@pytest.mark.parametrize(("ranks", "batch_size"), sample([(2, 3), (1, 1), (1, 64), (3, 1)], 2))
def test_uniform_logits_score_the_logarithm_of_the_vocabulary(byte_model, tmp_path, ranks, batch_size):
    model = random_llama(vocab_size=257, **SIZES)
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    options = ["--batch_size", batch_size, "--legacy_rows", 16]
    score = evaluate(tmp_path, byte_model[2].path, "pad", 24, "10M", *options, ranks=ranks)
    assert score["loss"] == float(np.float32(math.log(257))) and score["loss_stderr"] == 0
    assert score["legacy_loss"] == pytest.approx(math.log(257) * 4 / 5, rel=1e-7)


@pytest.mark.parametrize("layout", ["pad", "stream"])
def test_the_standard_error_is_over_documents(byte_model, layout):
    folder, model, data = byte_model
    units = [target_losses(model, ids) for ids in sequences_of(make_rows(data.documents, layout, 24))]
    if layout == "stream":
        starts = [end - 1 for end in accumulate(map(len, data.documents))]
        units = [unit for unit in np.split(np.concatenate(units), starts) if len(unit)]
    score = evaluate(folder, data.path, layout, 24, "10M")
    assert score["documents"] == len(units) and "bits_per_byte" not in score
    assert score["loss_stderr"] == pytest.approx(standard_error(units), rel=1e-4)
    assert score["perplexity_stderr"] == pytest.approx(score["perplexity"] * standard_error(units), rel=1e-4)


@pytest.mark.parametrize(("length", "stride"), sample([(32, 13), (32, 32), (256, 1), (3, 3)], 4))
def test_windows_score_each_token_once(byte_model, length, stride):
    folder, model, data = byte_model
    documents, windows = data.documents, ["--max_length", length, "--stride", stride]
    units = [window_losses(model, [256, *ids], length, stride) for ids in documents]
    total, text_bytes = sum(map(sum, units)), sum(len(text.encode()) for text in data.texts)
    score = score_of(folder, data.path, *windows)
    assert (score["tokens"], score["documents"], score["bytes"]) == (sum(map(len, documents)), len(units), text_bytes)
    assert score["bits_per_byte"] == pytest.approx(total / math.log(2) / text_bytes, rel=TOLERANCE)
    assert score["loss_stderr"] == pytest.approx(standard_error(units), rel=1e-4)

    score = score_of(folder, data.path, *windows, "--layout", "stream", "--max_tokens", 300)
    losses = window_losses(model, list(chain(*documents))[: score["tokens"] + 1], length, stride)
    assert 300 <= score["tokens"] < 300 + stride and "bits_per_byte" not in score
    assert score["loss"] == pytest.approx(np.mean(losses), abs=TOLERANCE)


def check_choices(folder, model, encode, start_id, questions, path, length=512):
    """The harness's rule: the ending's tokens are the whole text's, after as many as the context has alone."""
    lines, result = choose(folder, write_questions(path, questions), "--max_length", length)
    right = {"acc": [], "acc_norm": [], "acc_bytes": [], "acc_tokens": []}
    for item, line in zip(questions, lines, strict=True):
        scores, tokens = [], []
        for context, ending in zip(item.contexts, item.endings, strict=True):
            before = encode(context.rstrip())
            after = encode(f"{context} {ending}")[len(before) :]
            scores.append(-target_losses(model, ((before or [start_id]) + after)[-length - 1 :])[-len(after) :].sum())
            tokens.append(len(after))
        assert (line["label"], line["tokens"]) == (item.label, tokens)
        assert line["log_likelihoods"] == pytest.approx(scores, abs=1e-4 * max(tokens))
        sizes = [1, [len(text) for text in item.endings], [len(text.encode()) for text in item.endings], tokens]
        with np.errstate(divide="ignore"):
            picks = [np.argmax(np.array(scores) / size) for size in sizes]
        assert [line["pick"], line["pick_norm"]] == picks[:2]
        for name, pick in zip(right, picks, strict=True):
            right[name].append(pick == item.label)
    for name, marks in right.items():
        assert result[name] == pytest.approx(np.mean(marks))
    assert result["acc_norm_stderr"] == pytest.approx(np.std(right["acc_norm"], ddof=1) / math.sqrt(len(questions)))


def check_published(folder, end_id, start_id, t5_c4, tmp_path, documents, questions):
    """On raw C4, and on questions."""
    model, tokenizer = load_llama(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = t5_c4.texts[:documents]
    (tmp_path / "c4.jsonl").write_bytes(json_lines(texts))
    rows = make_rows([[*tokenizer.encode(text).ids, end_id] for text in texts], "pad", 256)
    score = score_of(folder, tmp_path / "c4.jsonl")
    assert score["tokens"] == count_targets(rows)
    assert score["loss"] == pytest.approx(mean_loss(model, sequences_of(rows)), abs=1e-4)
    check_choices(folder, model, lambda text: tokenizer.encode(text).ids, start_id, questions, tmp_path / "q.jsonl")


def test_stories260k_on_c4_and_questions(shared, t5_c4, tmp_path):
    """It was published without a tokenizer here, so it gets one of its size."""
    folder = shutil.copytree(shared / "models/stories260K", tmp_path / "model", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    (tmp_path / "texts.jsonl").write_bytes(json_lines(t5_c4.texts))
    run("lm-tokenize", "train", "--vocab_size", 512, "--output", tmp_path / "tokenizer", tmp_path / "texts.jsonl")
    shutil.copytree(tmp_path / "tokenizer", folder, dirs_exist_ok=True)
    end_token = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    end_id = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(end_token)
    check_published(folder, end_id, end_id, t5_c4, tmp_path, 20, HELLASWAG + VARIANTS)


def test_smollm2_on_c4_and_questions(t5_c4, tmp_path):
    questions = HELLASWAG + VARIANTS if FULL else HELLASWAG[:2]
    check_published(hub_model(), 2, 1, t5_c4, tmp_path, 8 if FULL else 2, questions)


@pytest.mark.parametrize(("name", "start"), [("t5", []), ("mistral_v1", [1])])
def test_a_tokenizer_s_start_token_is_kept_and_its_end_token_is_not(shared, t5_c4, tmp_path, name, start):
    model = random_llama(vocab_size=32100, **SIZES)
    model.save_pretrained(tmp_path)
    shutil.copytree(shared / "tokenizers" / name, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tmp_path.chmod(0o755)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    def encode(text):
        return start + tokenizer.encode(text, add_special_tokens=False).ids

    check_choices(tmp_path, model, encode, 1, [HELLASWAG[0], *VARIANTS[:4]], tmp_path / "q.jsonl", length=10)
    if start:  # then a pad row that is not cut has all its text scored, as a window has
        (tmp_path / "short.txt").write_text("One line.\nAnd another one.\n")
        padded, windows = (score_of(tmp_path, tmp_path / "short.txt", *options) for options in ([], ["--stride", 8]))
        assert padded == windows and padded["bytes"] == 25
