"""A model of transformers whose linear layers are replaced by another form, and its files."""

import json

import torch
from safetensors.torch import save_file

from support.small_run import CONFIG
from support.torch_llama import in_float64, random_model


def model_with_form(make_layer, family="llama", **keys):
    """make_layer gets each nn.Linear of the blocks, and gives the module that takes its place. The model is in fp64."""
    model = random_model(family, **CONFIG | keys)
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, make_layer(module))
    return in_float64(model)


def save_with_form(folder, model, layers):
    """`layers` is the value of lmsuite_layers, which None leaves out."""
    model.config.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lmsuite_layers": layers}))
    save_file(
        {name: value.detach().to(torch.float32) for name, value in model.named_parameters()},
        folder / "model.safetensors",
    )
    return folder
