"""The commands of docs/data.md run as they are written, from Parquet files and a hub name to a run."""

import gzip
import json
import shutil

from support.foreign_tokens import write_array, write_megatron, write_parquet
from support.hub import ModelHub
from support.manual import SHORT_RUN
from support.small_run import CONFIG
from support.tensor_files import read_header
from support.token_files import read_ids, texts, write_bare

END = 50256
DOCUMENTS = [[1000 + number] * (2 + number) for number in range(20)]
ENDED = [[*ids, END] for ids in DOCUMENTS]


def publish_gpt2(folder, shared):
    """As on the hub, only config.json names the end token."""
    folder.mkdir()
    shutil.copy(shared / "tokenizers/gpt2/tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 1024}')
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "eos_token_id": END}))
    return folder


def write_text(folder):
    for part in range(2):
        write_parquet(folder / f"corpus/part-{part}.parquet", text=texts(f"web{part}", 200))
    write_parquet(folder / "held-out.parquet", text=texts("held", 10))
    records = "".join(json.dumps({"content": text}) + "\n" for text in texts("code", 20))
    (folder / "code.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    for name in ("books", "notes"):
        (folder / name).mkdir()
        (folder / name / "one.txt").write_text("First line.\nSecond line.\n\nAnother paragraph.\n")


def write_foreign_tokens(folder):
    write_megatron(folder / "megatron/pile_text_document", ENDED)
    write_parquet(folder / "mapped.parquet", input_ids=ENDED)
    write_array(folder / "nanogpt/train.bin", ENDED)
    (folder / "llmc").mkdir()
    write_bare(folder / "llmc/fineweb_train_000001.bin", [token for ids in DOCUMENTS for token in (END, *ids)])


def test_parquet_files_become_a_run(checkout, shared):
    folder = checkout.folder
    write_text(folder)
    write_foreign_tokens(folder)
    (folder / "tiny.json").write_text(json.dumps(CONFIG))
    with ModelHub({"openai-community/gpt2": publish_gpt2(folder / "published", shared)}) as hub:
        append = {"lm-train": f"{SHORT_RUN} --model_config=tiny.json --eval_max_tokens=64"}
        checkout.follow("docs/data.md", append, hub.connect(checkout))
        hub.shutdown()

    def documents(name):
        return [list(ids) for ids in read_ids(folder / f"data/{name}.h5")[0]]

    training, validation = documents("train"), documents("val")
    assert len(training) + len(validation) == 400 and validation
    assert not any(ids in training for ids in validation)
    assert all(ids[-1] == END for ids in training + documents("held-out"))

    web = training + validation
    mixed = documents("mix")
    assert 0.78 < sum(len(ids) for ids in mixed if ids in web) / sum(map(len, mixed)) < 0.82
    assert max(map(mixed.count, mixed)) == 4

    for name in ("pile", "mapped", "owt"):
        assert sorted(documents(name)) == ENDED
    assert sorted(documents("fineweb")) == [[END, *ids] for ids in DOCUMENTS]

    checkout.shell("lm-convert runs/web export")
    assert (folder / "export/tokenizer.json").exists()
    assert read_header(folder / "export/model.safetensors")[0]["model.embed_tokens.weight"]["shape"][0] == END + 1
