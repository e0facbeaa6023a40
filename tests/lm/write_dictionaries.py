"""Has SAELens write tiny dictionaries, each with an input and its own results.

    python -m tests.lm.write_dictionaries

It adds those of the installed version of SAELens that tests/data/dictionaries lacks.
"""

import pathlib
import warnings

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "dictionaries"
WIDTH = 8
FEATURES = 16
STREAM = {"hook_name": "blocks.1.hook_resid_pre", "model_name": "gpt2-small"}
Z = STREAM | {"hook_name": "blocks.1.attn.hook_z"}
MLP = STREAM | {
    "hook_name": "blocks.1.mlp.hook_in",
    "hook_name_out": "blocks.1.hook_mlp_out",
}
TRANSCODER = {"d_out": WIDTH, "apply_b_dec_to_input": False, "metadata": MLP}
UNIT_TOP_K = {"k": 3, "rescale_acts_by_decoder_norm": True}

NEW = {
    "standard": {"architecture": "standard"},
    "jumprelu": {"architecture": "jumprelu", "apply_b_dec_to_input": False},
    "gated": {"architecture": "gated"},
    "topk": {"architecture": "topk", "k": 3},
    "topk_rescaled": {"architecture": "topk", **UNIT_TOP_K},
    "layer_norm": {
        "architecture": "topk",
        "k": 12,
        "normalize_activations": "layer_norm",
    },
    "constant_norm": {
        "architecture": "standard",
        "normalize_activations": "constant_norm_rescale",
    },
    "z": {"architecture": "standard", "reshape_activations": "hook_z", "metadata": Z},
    "bfloat16": {"architecture": "standard", "dtype": "bfloat16"},
    "transcoder": {"architecture": "transcoder", **TRANSCODER},
    "jumprelu_skip": {"architecture": "jumprelu_skip_transcoder", **TRANSCODER},
    "topk_skip": {"architecture": "topk_skip_transcoder", **TRANSCODER, **UNIT_TOP_K},
}
OLD = {
    "scaled": {"finetuning_scaling_factor": True},
    "gated": {"architecture": "gated"},
    "jumprelu": {"architecture": "jumprelu"},
    "topk": {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}},
}
OLD_DEFAULTS = {
    "architecture": "standard",
    "activation_fn_str": "relu",
    "apply_b_dec_to_input": True,
    "finetuning_scaling_factor": False,
    "context_size": 128,
    "hook_layer": 1,
    "hook_head_index": None,
    "prepend_bos": True,
    "dataset_path": "none",
    "dataset_trust_remote_code": False,
    "normalize_activations": "none",
    "dtype": "float32",
    "device": "cpu",
    **STREAM,
}


def randomized(sae):
    """SAELens starts its biases at zero, where a mistake with them would not show."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in sae.parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) / 2)
    return sae


def made(settings):
    import sae_lens

    settings = {"d_in": WIDTH, "d_sae": FEATURES, **settings}
    with warnings.catch_warnings(action="ignore"):
        return randomized(sae_lens.SAE.from_dict(settings))


def results(sae):
    """An input of five positions, with SAELens's features and outputs in float32."""
    import torch

    x = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1)) + 0.5
    if sae.hook_z_reshaping_mode:
        x = x.reshape(5, 2, WIDTH // 2)
    sae = sae.to(torch.float32)
    with torch.no_grad():
        return {"x": x, "features": sae.encode(x), "output": sae(x)}


def main():
    import sae_lens
    from safetensors.torch import save_file

    version = sae_lens.__version__
    if int(version.split(".")[0]) < 6:
        defaults = OLD_DEFAULTS | {"sae_lens_training_version": version}
        cases = {name: defaults | settings for name, settings in OLD.items()}
    else:
        cases = {name: {"metadata": STREAM} | x for name, x in NEW.items()}
    for name, settings in cases.items():
        folder = FOLDER / version / name
        if not folder.exists():
            sae = made(settings)
            sae.save_model(str(folder))
            save_file(results(sae), folder / "results.safetensors")


if __name__ == "__main__":
    main()
