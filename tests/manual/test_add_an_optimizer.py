"""RMSprop is registered, trained and tuned beside AdamW. heavy/test_changed_sources.py also builds and tests it."""

from support.rebuilt import stand_in_for_build
from support.results import checkpoint_state

REGISTRY = "train/optimizers/registry.c"


def test_the_example_ends_in_a_tuned_comparison(checkout):
    checkout.make_first_run()
    short = "--num_training_steps=2"
    stand_in_for_build(checkout, REGISTRY, {"lm-train": f"train_with_example {short}"})
    table = checkout.follow("docs/add-an-optimizer.md").stdout

    assert (checkout.folder / REGISTRY).read_text().count("ROW(rmsprop)") == 1
    assert "square_avg" in checkpoint_state(checkout.folder / "runs/rmsprop", 2)["lm_head.weight"]
    for name in ("adamw", "rmsprop"):
        assert len(list(checkout.folder.glob(f"runs/tuning/{name}-*-seed1"))) >= 3
        assert len(list(checkout.folder.glob(f"runs/tuning/{name}-*-seed2"))) == 1
        assert name in table
