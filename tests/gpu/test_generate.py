"""Generation on the device."""

import json

from support.cuda_target import on_targets
from support.device_runs import CASES, options_for
from support.families import FAMILIES, family_model
from support.methods import options_of
from support.programs import run


@on_targets("shape, dtype", CASES, sample=[("tiled", "float32")], both_orders=False)
def test_each_token_is_one_that_the_cpu_finds_likeliest(target, shape, dtype, small, tmp_path):
    """Rounding may decide between two close tokens, so the CPU draws from its best two, after the device's text."""
    options = options_for(shape, "float32", tmp_path) | {"device": "cpu", "lr": 1e-5}
    config = json.loads(options["model_config"].read_text())
    options["model_config"].write_text(json.dumps(config | {"tie_word_embeddings": False}))  # or one token repeats
    small.train(tmp_path / "run", **options)

    def generate(ids, *options, **launch):
        words = ["--checkpoint", tmp_path / "run", "--prompt_ids", ids, "--json", "--ignore_eos", *options]
        return json.loads(run("lm-eval", "generate", *words, **launch).stdout)["ids"]

    prompt = list(b"each rank waits for the token")
    found = generate(prompt, "--max_new_tokens", 8, "--dtype", dtype, "--device", "cuda", prefix=target.prefix())
    assert len(set(found)) > 1
    if dtype == "float32":
        assert found == generate(prompt, "--max_new_tokens", 8)
        return
    best_two = ["--max_new_tokens", 1, "--top_k", 2, "--temperature", 1e6]
    for count, token in enumerate(found):
        assert any(generate(prompt + found[:count], *best_two, "--seed", seed) == [token] for seed in range(12))


@on_targets("family", FAMILIES, sample=list(FAMILIES), both_orders=False)
def test_a_family_continues_a_text_as_on_the_cpu(target, family, small, tmp_path):
    model = family_model(family, tie_word_embeddings=False, initializer_range=0.3)
    small.train(tmp_path / "run", **options_of("adamw", tmp_path, model=model))
    words = ["generate", "--checkpoint", tmp_path / "run", "--prompt", "each rank waits", "--max_new_tokens", 8]
    words += ["--json", "--ignore_eos", "--dtype", "float32"]
    found = json.loads(run("lm-eval", *words, "--device", "cuda", prefix=target.prefix()).stdout)["ids"]
    assert len(set(found)) > 1 and found == json.loads(run("lm-eval", *words).stdout)["ids"]
