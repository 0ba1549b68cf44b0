"""The example form is registered, trained and exported. heavy/test_changed_sources.py also builds it, and the gate."""

from support.manual import write_script
from support.rebuilt import stand_in_for_build
from support.results import checkpoint_weights
from support.tensor_files import read_header

REGISTRY = "common/model/linear/registry.c"
SCALES = "model.layers.0.mlp.up_proj.row_scale"


def test_the_example_form_is_trained_and_merged_for_export(checkout):
    checkout.make_first_run()
    stand_in_for_build(checkout, REGISTRY, {"lm-train": "train_with_form", "lm-convert": "convert_with_form"})
    # reference/test_added_form.py has this form's gradient check.
    write_script(checkout.folder / "scripts/check-gradients.sh", "true")
    checkout.follow("docs/change-the-model.md")

    assert (checkout.folder / REGISTRY).read_text().count("ROW(row_scaled)") == 1
    assert SCALES in checkpoint_weights(checkout.folder / "runs/scaled", 2)
    exported = read_header(checkout.folder / "runs/scaled/export/model.safetensors")[0]
    assert SCALES not in exported and "model.layers.0.mlp.up_proj.weight" in exported
