"""The path by which pickles from release 0.1.0 name the loader. Nothing imports it."""

from ..lm import load

load_pretrained = load
