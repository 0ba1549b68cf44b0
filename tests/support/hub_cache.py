"""Hugging Face's local cache, as `hf download` lays it out."""

import hashlib
import os

VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")


def only(**variables):
    """The machine's own cache is hidden in this environment."""
    return dict.fromkeys(VARIABLES, "") | {name: str(value) for name, value in variables.items()}


def put_in_cache(cache, name, folder, commit="a" * 40, ref="main"):
    """This copies the folder's files into a snapshot, which it returns."""
    model = cache / f"models--{name.replace('/', '--')}"
    snapshot = model / "snapshots" / commit
    for made in (snapshot, model / "blobs", (model / "refs" / ref).parent):
        made.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        blob = model / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        blob.write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
    (model / "refs" / ref).write_text(commit)
    return snapshot
