"""lm-eval generate, and lm-train --prompt."""

import json
import os
import pty
import shutil
import subprocess
from signal import SIGUSR1

import pytest
from support.methods import DROPOUT, METHODS, SHORT
from support.programs import ENVIRONMENT, command, refused, run
from support.rank_faults import Fault, with_faults
from support.sampling import in_turn, sample
from support.small_run import folder_bytes, metrics

DRAWN = ["--temperature", 1, "--ignore_eos"]


def generate(checkpoint, *options, **launch):
    return json.loads(run("lm-eval", "generate", "--checkpoint", checkpoint, "--json", *options, **launch).stdout)


def samples(save_dir):
    path = save_dir / "samples.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_the_seed_alone_fixes_the_draws(finished):
    first = generate(finished, *DRAWN, "--seed", 1)
    assert len(first["ids"]) == 100 and first["stopped_by"] == "max_new_tokens"
    assert generate(finished, *DRAWN, "--seed", 1, "--threads", 1, ranks=2)["ids"] == first["ids"]
    assert generate(finished, *DRAWN, "--seed", 1, "--max_new_tokens", 9)["ids"] == first["ids"][:9]
    assert generate(finished, *DRAWN, "--seed", 2)["ids"] != first["ids"]


def test_a_character_in_several_tokens_is_printed_whole(finished):
    """At this temperature the bytes are random, so some form characters and most do not."""
    options = ["--prompt", "naïve ", "--temperature", 1e6, "--ignore_eos", "--max_new_tokens", 900]
    result = generate(finished, *options)
    assert result["prompt_ids"] == list("naïve ".encode())
    end = next(token["content"] for token in tokenizer_of(finished)["added_tokens"] if token["id"] == 256)
    text = b"".join(end.encode() if id == 256 else bytes([id]) for id in result["ids"]).decode(errors="replace")
    assert result["text"] == text and any("\x7f" < character != "\ufffd" for character in text)
    words = command("lm-eval", "generate", "--checkpoint", finished, *options)
    assert subprocess.run(words, capture_output=True, env=ENVIRONMENT).stdout == f"naïve {text}\n".encode()

    terminal, its_end = pty.openpty()
    subprocess.run(words, stdout=its_end, stderr=subprocess.DEVNULL, env=ENVIRONMENT, check=True)
    assert "\x1b" in text and b"\x1b" not in os.read(terminal, 1 << 16)


def tokenizer_of(save_dir):
    return json.loads((save_dir / "model_12/tokenizer.json").read_text())


def test_it_stops_at_an_end_token(finished):
    options = ["--temperature", 1e6, "--max_new_tokens", 2000]
    whole, stopped = generate(finished, *options, "--ignore_eos"), generate(finished, *options)
    assert stopped["ids"] == whole["ids"][: whole["ids"].index(256) + 1] and stopped["stopped_by"] == "eos"
    assert stopped["prompt_ids"] == [256] and whole["text"].startswith(stopped["text"])


def test_text_comes_before_the_end(finished):
    words = command("lm-eval", "generate", "--checkpoint", finished, "--ignore_eos", "--max_new_tokens", "300K")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=ENVIRONMENT) as job:
        assert len(job.stdout.read(40)) == 40 and job.poll() is None
        job.kill()


def test_ids_need_no_tokenizer(finished, tmp_path):
    run("lm-convert", finished, tmp_path / "bare")
    for path in (tmp_path / "bare").glob("*token*"):
        path.unlink()
    wanted = generate(finished, "--prompt", "the", "--ignore_eos")["ids"]
    for ids in ("116,104,101", "[116, 104, 101]\n", "116 104 101"):
        assert generate(tmp_path / "bare", "--prompt_ids", ids, "--ignore_eos")["ids"] == wanted
    printed = run("lm-eval", "generate", "--checkpoint", tmp_path / "bare", "--prompt_ids", ids, "--ignore_eos").stdout
    assert printed == " ".join(map(str, [*b"the", *wanted])) + "\n"
    refused("lm-eval", "generate", "--checkpoint", tmp_path / "bare", "--prompt", "a", saying=["--tokenizer_path"])


def test_a_named_tokenizer_gives_the_special_ids(small, finished, tmp_path):
    """As for a stock config, whose ids are T5's, after a run on another tokenizer's bare tokens."""
    config = tmp_path / "config.json"
    own = json.loads((finished / "model_12/config.json").read_text())
    config.write_text(json.dumps(own | {"bos_token_id": 0, "eos_token_id": 1}))
    small.train(tmp_path / "run", model_config=config, data_path=shutil.copy(small.tokens, tmp_path / "bare.bin"))
    options = ["--tokenizer_path", finished / "model_12", "--temperature", 1e6, "--max_new_tokens", 2000]
    result = generate(tmp_path / "run", *options)
    assert (result["prompt_ids"], result["ids"][-1], result["stopped_by"]) == ([256], 256, "eos")


def test_a_start_token_that_is_spelt_out_is_not_doubled(finished, tmp_path):
    tokenizer = tokenizer_of(finished)
    start = tokenizer["added_tokens"][0]["content"]
    single = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": {start: {"id": start, "ids": [256], "tokens": [start]}},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    for prompt, ids in (("a", [256, 97]), (f"{start}a", [256, 97]), (start, [256]), (f"a{start}", [256, 97, 256])):
        options = ["--tokenizer_path", tmp_path, "--prompt", prompt, "--max_new_tokens", 1]
        assert generate(finished, *options)["prompt_ids"] == ids


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--prompt_ids", "1,257"], ["'257'", "0 to 256"]),
        (["--prompt_ids=-1"], ["'-1'"]),
        (["--prompt_ids", "9" * 30], ["0 to 256"]),
        (["--prompt_ids", "[]"], ["empty"]),
        (["--prompt_ids", "1", "--prompt", "a"], ["leave one out"]),
        (["--prompt", os.fsdecode(b"caf\xe9")], ["--prompt", "byte 4", "UTF-8"]),
        (["--prompt", "ab", "--max_new_tokens", 1 << 20], ["--max_new_tokens", "limit"]),
        (["--top_p", 1.5], ["--top_p"]),
        (["--temperature=-1"], ["--temperature"]),
    ],
)
def test_bad_input(finished, options, saying):
    refused("lm-eval", "generate", "--checkpoint", finished, *options, saying=saying)


SHARDINGS = [{}, {"ranks": 2}, {"ranks": 2, "sharding": "optimizer"}, {"ranks": 3, "sharding": "full"}]
FORMS = ["full-rank", "relora", "sltrain", "golore", "galore_adamw8bit_per_layer"]


@pytest.mark.parametrize(("method", "sharding"), in_turn(FORMS, *reversed(SHARDINGS)), ids=str)
def test_samples_are_the_checkpoints_own_and_change_nothing(small, tmp_path, method, sharding):
    options = SHORT | DROPOUT | METHODS[method] | sharding | {"save_every": 3, "activation_checkpointing": True}
    options.pop("model", None)
    drawn = {"top_k": 40, "max_new_tokens": 15, "seed": 5}
    small.train(tmp_path / "plain", **options, seed=5)
    log = small.train(tmp_path / "sampled", **options, **drawn, prompt='the "row"').stderr
    assert metrics(tmp_path / "sampled") == metrics(tmp_path / "plain")
    plain, sampled = (folder_bytes(tmp_path / name / "model_7") for name in ("plain", "sampled"))
    tensors = [name for name in plain if name.endswith(".h5")]
    assert tensors and all(plain[name] == sampled[name] for name in tensors)

    assert [line["update_step"] for line in samples(tmp_path / "sampled")] == [3, 6, 7]
    assert log.count('sample "the \\"row\\"') == 3
    for line in sample(samples(tmp_path / "sampled"), every=3):
        flags = [f"--{name}={value}" for name, value in drawn.items()]
        alone = generate(tmp_path / f"sampled/model_{line['update_step']}", "--prompt", line["prompt"], *flags)
        assert line["text"] == alone["text"].replace("\0", "?")


def test_a_sample_may_outgrow_a_row_and_a_resumed_run_may_change_the_prompt(small, tmp_path):
    options = {"max_length": 8, "temperature": 1, "max_new_tokens": 30, "save_every": 4}
    small.train(tmp_path, **options, prompt="a long prompt: each row", stop_after=4, status=75)
    small.train(tmp_path, **options, prompt="")
    assert [(line["update_step"], line["prompt"][:1]) for line in samples(tmp_path)] == [(4, "a"), (8, ""), (12, "")]
    small.train(tmp_path / "short", **options, prompt="each row", stop_after=4, status=75)
    assert samples(tmp_path / "short")[0]["text"] == samples(tmp_path)[0]["text"] != ""


def test_a_signal_is_not_kept_waiting(small, tmp_path):
    """The second rank is signalled within the first sample, which would take hours."""
    options = {"prompt": "a", "max_new_tokens": "1M", "save_every": 1, "ranks": 2}
    signalled = with_faults(Fault(1, "all_reduce", 200, "signal", SIGUSR1))
    log = small.train(tmp_path, **options, prefix=signalled, status=75).stderr
    assert "step 1 has no sample" in log and "stopped after step 1 by SIGUSR1" in log


def test_a_prompt_that_cannot_be_used_does_not_cost_the_run(small, tmp_path):
    bare = shutil.copy(small.tokens, tmp_path / "bare.bin")
    for name, options, cause in (
        ("bare", {"data_path": bare, "prompt": "a"}, "--tokenizer_path"),
        ("latin", {"prompt": os.fsdecode(b"\xe9")}, "UTF-8"),
    ):
        log = small.train(tmp_path / name, **options, ranks=2).stderr
        assert any("no text is sampled" in line and cause in line for line in log.splitlines())
        assert (tmp_path / name / "model_12").is_dir() and samples(tmp_path / name) == []
