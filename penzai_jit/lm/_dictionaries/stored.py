"""Reads a stored dictionary's settings and arrays, and checks them."""

import pathlib
import zipfile
import zlib
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ..._base.errors import brief, expect
from .._checkpoints.files import Fields
from .._checkpoints.tensors import FLOATS, FileReader
from .dictionary import FEATURES, weight_axes

Arrays = dict[str, np.ndarray]

UNKNOWN = (
    "which is not known here and may change its results.\n"
    "If you know that it does not, take it out of the config."
)

_Value = TypeVar("_Value")
_TYPE_NAMES = {bool: "true or false", int: "an integer", str: "text", dict: "an object"}


class Settings(NamedTuple):
    """A dictionary's config, with the name of its owner for errors."""

    owner: str
    fields: Fields

    def get(self, key: str, cls: type[_Value]) -> _Value | None:
        """A setting of this type, or None if it is absent or null."""
        value = self.fields.get(key)
        ok = value is None or type(value) is cls
        name = f"{key} in {self.owner}"
        expect(ok, name, _TYPE_NAMES[cls], value, error=ValueError)
        return value

    def need(self, key: str, cls: type[_Value]) -> _Value:
        value = self.get(key, cls)
        if value is None:
            raise ValueError(f"{self.owner} lacks the setting {key}.\nCopy it again.")
        return value

    def inner(self, key: str) -> "Settings":
        return Settings(self.owner, self.get(key, dict) or {})

    def refusal(self, key: str, reason: str) -> ValueError:
        """The error for a setting that cannot be honoured."""
        value = brief(self.fields.get(key))
        return ValueError(f"{self.owner} has {key}={value}, {reason}")


def read_safetensors(file: pathlib.Path) -> Arrays:
    arrays = {}
    with FileReader() as reader:
        for tensor in reader.tensors(file):
            if tensor.dtype not in FLOATS:
                raise _not_floats(file, tensor.key, tensor.dtype)
            arrays[tensor.key] = tensor.read(()).astype(np.float32, copy=False)
    return arrays


def read_npz(file: pathlib.Path) -> Arrays:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(
            f"{file} is truncated, damaged or holds pickles ({error}).\nDelete it and "
            "fetch it again. If it is a pointer of Git LFS, run `git lfs pull`."
        ) from None
    for key, array in arrays.items():
        if array.dtype.kind != "f":
            raise _not_floats(file, key, array.dtype)
    return {key: x.astype(np.float32, copy=False) for key, x in arrays.items()}


def _not_floats(file: pathlib.Path, key: str, dtype: object) -> ValueError:
    return ValueError(
        f"{file} has {key} in {dtype}.\nSave it in float32, float16 or bfloat16."
    )


def renamed(
    arrays: Arrays,
    keys: Mapping[str, str],
    *,
    owner: str,
    width: int | None = None,
    features: int | None = None,
) -> Arrays:
    """The arrays by the names of `Dictionary`'s fields, with their shapes checked.

    Args:
        arrays: The arrays by their stored keys.
        keys: The stored key of each field that this kind of dictionary has.
        owner: Where they are from, for errors.
        width: The size of the input, if the config gives it.
        features: The number of features, if the config gives it.
    """
    missing = sorted(set(keys.values()) - set(arrays))
    if missing:
        raise ValueError(
            f"{owner} lacks the weights {missing}. It has {sorted(arrays)}.\n"
            "Check that the config and the weights are of one dictionary."
        )
    unused = sorted(set(arrays) - set(keys.values()))
    if unused:
        raise ValueError(
            f"{owner} has the weights {unused}, which a dictionary of its kind does "
            "not use.\nCheck that the config and the weights are of one dictionary."
        )
    if width is None:
        width = arrays[keys["decoder_bias"]].size
    if features is None:
        features = arrays[keys["encoder_bias"]].size
    axes = weight_axes(None)
    for field, key in keys.items():
        shape = tuple(features if x == FEATURES else width for x in axes[field])
        if arrays[key].shape != shape:
            raise ValueError(
                f"{owner} has {key} of shape {arrays[key].shape}, but {features} "
                f"features of width {width} need {shape}.\nCheck that the config and "
                "the weights are of one dictionary, which is for one block."
            )
    return {field: arrays[key] for field, key in keys.items()}
