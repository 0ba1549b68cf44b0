"""Makes one tensor's gradient overflow, by way of a checkpoint."""

import h5py

from support.draws import XXHASH
from support.methods import LAST_EVENT
from support.results import reseal
from support.small_run import folder_bytes


def spoil_the_gradient_of_up_proj(checkpoint, layer=0):
    """With a huge input and weights of zero, the output is zero and only the weights' own gradient overflows."""
    for kind, suffix in (("weights", ""), ("optimizer", ".training_weight")):
        with h5py.File(checkpoint / f"{kind}-{1 + layer:05}.h5", "r+") as file:
            for name, array in ((key.removesuffix(suffix), file[key]) for key in file if key.endswith(suffix)):
                if "post_attention_layernorm" in name:
                    array[...] = 1e25
                elif "up_proj" in name and name.endswith(("weight", "lora_B", "sparse_value")):
                    array[...] = 0
                data = array[()].tobytes()
                array.attrs.modify("checksum", f"{XXHASH.XXH3_64bits(data, len(data)):016x}")
    reseal(checkpoint)


def check_bad_gradient(small, folder, options):
    """It comes on a refresh or a merge, comes again, is named, and stops the run with no new checkpoint."""
    save_dir = folder / "run"
    checkpoint = save_dir / f"model_{LAST_EVENT - 1}"
    small.train(save_dir, **options, stop_after=LAST_EVENT - 1, status=75)
    spoil_the_gradient_of_up_proj(checkpoint)
    saved = folder_bytes(checkpoint)
    log = small.train(save_dir, **options, save_every=1, max_bad_updates=2, status=1).stderr
    assert "model.layers.0.mlp.up_proj." in log
    assert list(save_dir.glob("model_*")) == [checkpoint] and folder_bytes(checkpoint) == saved
