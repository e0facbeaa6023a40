"""The tiny dictionaries that SAELens wrote, and ways to change and check them."""

import json
import shutil

import numpy as np
from penzai import pz

import penzai_jit as pj

from .write_dictionaries import FOLDER

NEW = FOLDER / "6.61.5"
OLD = FOLDER / "5.11.0"
ABSENT = object()


def read_arrays(file):
    from safetensors.numpy import load_file

    return load_file(file)


def write_arrays(arrays, file):
    from safetensors.numpy import save_file

    save_file({key: np.array(x, order="C") for key, x in arrays.items()}, file)


def updated(fields, changes):
    return {key: x for key, x in (fields | changes).items() if x is not ABSENT}


def changed(original, folder, *, metadata=None, weights=None, **settings):
    """A copy of a dictionary's folder. `ABSENT` removes a setting or a weight."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    config = updated(json.loads((folder / "cfg.json").read_text()), settings)
    if metadata:
        config["metadata"] = updated(config["metadata"], metadata)
    (folder / "cfg.json").write_text(json.dumps(config))
    if weights:
        file = folder / "sae_weights.safetensors"
        write_arrays(updated(read_arrays(file), weights), file)
    return folder


def site_axes(x):
    return ("embedding",) if x.ndim == 2 else ("heads", "projection")


def named(x):
    return pz.nx.wrap(x, "seq", *site_axes(x))


def assert_close(ours, expected, *axes):
    actual = pj.to_numpy(ours, "seq", *axes)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def assert_gives(dictionary, results):
    """`results` has an input "x", and the "features" and "output" to expect."""
    x = np.asarray(results["x"])
    features = np.asarray(results["features"])
    assert 0 < np.count_nonzero(features) < features.size
    both = pj.Jitted(lambda layer, x: (layer.encode(x), layer(x)))
    our_features, output = both(dictionary, named(x))
    assert_close(our_features, features, "features")
    assert_close(output, results["output"], *site_axes(x))


def results_of(folder):
    return read_arrays(folder / "results.safetensors")
