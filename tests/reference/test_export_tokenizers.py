"""On an export, AutoTokenizer and generate() give the ids of training and the greedy text of lm-eval generate."""

import json
import shutil

import pytest
from support.programs import FULL, run
from support.small_run import CONFIG
from support.small_tokenizers import END, KINDS, SIZE, save_tokenizer
from support.token_files import write_bare
from support.tokenizer_checks import added
from support.tokenizing import json_lines, tokenize
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = ["In 2000 the ferry left the quay.", " the  thing,\n\tcafe\u0301 ", "nothing <|im_end|> <s>at all"] * 8
REAL = ["t5", "gpt2", "gpt_neox", "mistral_v1", "olmo2_dolma2", "qwen2", "smollm2"]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "olmo2", "smollm3"]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def train(folder, *options, status=0, **model):
    """On the tokens that tokenize() left in the folder, unless the options name others. Gives the log."""
    (folder / "model.json").write_text(json.dumps(CONFIG | {"initializer_range": 0.5} | model))
    start = [] if "--init_from" in options else ["--model_config", folder / "model.json", "--vocab_size", 0]
    data = [] if "--data_path" in options else ["--data_path", folder / "tokens/input.bin"]
    layout = "stream" if "--tokenizer_path" in options else "pack"
    steps = ["--max_length", 16, "--total_batch_size", 2, "--num_training_steps", 2, "--warmup_steps", 0, "--lr", 0.01]
    arguments = [*start, *data, *steps, "--layout", layout, "--threads", 1, "--save_dir", folder / "run", *options]
    return run("lm-train", *arguments, status=status).stderr


def export(folder, *options):
    run("lm-convert", folder / "run", folder / "export", *options)
    return folder / "export"


def assert_ids_of_training(exported, documents, texts=TEXTS):
    encoded = AutoTokenizer.from_pretrained(exported)(texts)["input_ids"]
    assert encoded == [ids[:-1] for ids in documents]


def assert_same_greedy_text(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "export")
    model = AutoModelForCausalLM.from_pretrained(folder / "export")
    prompt = tokenizer(TEXTS[0], return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=6)[0].tolist()
    for source in ("run", "export"):
        options = ["--prompt", TEXTS[0], "--max_new_tokens", 6, "--json"]
        found = json.loads(run("lm-eval", "generate", "--checkpoint", folder / source, *options).stdout)
        assert found["prompt_ids"] + found["ids"] == ids
    return model


def check_pipeline(folder, tokenizer, family, is_qwens, *options):
    documents = tokenize(folder, tokenizer, json_lines(TEXTS), *options)
    train(folder, model_type=family)
    exported = export(folder)
    assert_ids_of_training(exported, documents)
    model = assert_same_greedy_text(folder)
    assert model.config.model_type == ("llama" if family == "qwen2" and not is_qwens else family)

    # The export's tokenizer is still the data's, so that its token files mix with the first ones.
    (folder / "again").mkdir()
    assert tokenize(folder / "again", exported, json_lines(TEXTS)) == documents
    run("lm-shard", "--output", folder / "both/train.h5", folder / "tokens", folder / "again/tokens")


@pytest.mark.parametrize(
    ("family", "kind"),
    [(family, kind) for family in FAMILIES for kind in KINDS if FULL or family == "qwen2" or kind == "t5"]
    + ([] if FULL else [("qwen3", "gpt2"), ("qwen3", "qwen2")]),
)
def test_each_family_with_each_kind_of_tokenizer(family, kind, tmp_path):
    check_pipeline(tmp_path, save_tokenizer(tmp_path / "tokenizer", kind), family, kind == "qwen2")


@pytest.mark.parametrize("family", FAMILIES if FULL else ["qwen2"])
@pytest.mark.parametrize("name", REAL if FULL else REAL[:1])
def test_real_tokenizers(name, family, shared, tmp_path):
    end = ["--eos_token", END] if name in ("olmo2_dolma2", "smollm2") else []
    check_pipeline(tmp_path, shared / "tokenizers" / name, family, name == "qwen2", *end)


def test_an_ordinary_piece_that_ends_documents_splits_no_text(tmp_path):
    check_pipeline(tmp_path, save_tokenizer(tmp_path / "tokenizer", "qwen2"), "qwen2", True, "--eos_token", "t")


def test_a_qwen2_with_a_window_becomes_a_llama_of_that_length(tmp_path):
    tokenize(tmp_path, "bytes", json_lines(TEXTS))
    train(tmp_path, model_type="qwen2", use_sliding_window=True, sliding_window=48, max_window_layers=0)
    export(tmp_path)
    assert assert_same_greedy_text(tmp_path).config.max_position_embeddings == 48


def test_every_setting_travels_from_the_token_files_to_the_export(tmp_path):
    settings = {"model_max_length": 77, "padding_side": "left", "split_special_tokens": True, "mine": {"a": [1, 0.5]}}
    settings |= {"add_prefix_space": True, "image_token": "<img>"}
    call = {key: value for key, value in added(0, "<call>").items() if key != "id"}
    more = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {str(SIZE): call}}
    source = save_tokenizer(tmp_path / "tokenizer", "gpt2", settings | more)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("tools")
    texts = [f"{text}<call>{END}" for text in TEXTS]
    documents = tokenize(tmp_path, source, json_lines(texts))
    assert_ids_of_training(source, documents, texts)
    run("lm-shard", "--output", tmp_path / "data/train.h5", tmp_path / "tokens")
    train(tmp_path, "--data_path", tmp_path / "data/train.h5")
    assert_ids_of_training(export(tmp_path), documents, texts)
    config = json.loads((tmp_path / "export/tokenizer_config.json").read_text())
    assert json.dumps({key: config[key] for key in settings}) == json.dumps(settings)
    assert config["added_tokens_decoder"][str(SIZE)] == call
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == {"default": TEMPLATE, "tools": "tools"}


def test_a_chat_model_keeps_its_template_and_stop_id_under_another_document_end(tmp_path):
    tokenize(tmp_path, save_tokenizer(tmp_path / "tokenizer", "gpt2", {"eos_token": "<|im_end|>"}), json_lines(TEXTS))
    train(tmp_path)
    chat, more = export(tmp_path), tmp_path / "more"
    more.mkdir()
    documents = tokenize(more, chat, json_lines(TEXTS), "--eos_token", END)
    (chat / "chat_template.jinja").write_text(TEMPLATE)
    for stop, status in ((["--stop_after", 1], 75), ([], 0)):
        assert "tokenizer" not in train(more, "--init_from", chat, *stop, status=status)
    for options in ([], ["--tokenizer_path", chat]):
        assert_ids_of_training(export(more, *options), documents)
        rendered = AutoTokenizer.from_pretrained(more / "export").apply_chat_template(
            [{"content": "a"}], tokenize=False
        )
        assert rendered == "a<|im_end|>"
        assert assert_same_greedy_text(more).generation_config.eos_token_id == [SIZE, SIZE + 1]


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_run_keeps_the_ids_of_a_tokenizer_json_that_was_read_alone(is_bare, tmp_path):
    """The first release read it so, and its checkpoints name special tokens that are ordinary pieces."""
    folder = save_tokenizer(tmp_path / "tokenizer", "gpt2")
    documents = tokenize(tmp_path, folder, json_lines(TEXTS))
    data = tmp_path / "tokens/input.bin"
    if is_bare:
        data = write_bare(tmp_path / "bare.bin", [token for ids in documents for token in ids])
    command = ["--data_path", data, "--tokenizer_path", folder]
    train(tmp_path, *command, "--stop_after", 1, status=75)
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "pad_token": "[PAD]", "bos_token": "t"}
    save_tokenizer(folder, "gpt2", settings)
    assert "resuming from" in train(tmp_path, *command)
    assert_ids_of_training(export(tmp_path, "--tokenizer_path", folder), documents)

    checkpoint = shutil.copytree(tmp_path / "run/model_2", tmp_path / "copy")
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "bos_token": "t"}))
    assert tokenize(tmp_path, checkpoint, json_lines(TEXTS)) == documents
