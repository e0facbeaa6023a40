"""The loader under its first name."""

import os
import tempfile

from penzai.models.transformer.model_parts import TransformerLM

from .. import lm
from .._base.errors import require
from .._base.exports import named_in
from ..lm._files import NoSafetensorsError, check_name


@named_in("penzai_jit.demo")
def load_pretrained(name: str | os.PathLike[str]) -> TransformerLM:
    """As `lm.load` in float32, but transformers converts weights in torch's own format.

    Raises:
        ImportError: If the `pretrained` extra is not installed.

    Examples:
        >>> model = pj.demo.load_pretrained("EleutherAI/pythia-14m")
    """
    check_name(name)
    require("torch", "pretrained")
    transformers = require("transformers", "pretrained")
    try:
        return lm.load(name)
    except NoSafetensorsError:
        model = transformers.AutoModelForCausalLM.from_pretrained(os.fspath(name))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return lm.load(folder)
