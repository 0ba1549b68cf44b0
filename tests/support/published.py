"""Real published models."""

from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hub_model(name=SMOLLM2):
    """Its folder in the hub's cache. The test is skipped where the hub does not serve it."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return Path(
            snapshot_download(
                name, allow_patterns=["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
            )
        )
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"needs {name} from the hub: {type(error).__name__}")
