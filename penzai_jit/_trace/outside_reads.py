"""Finds the lines of some code that read the clock or a file.

Those reads are calls of C functions, which no hook reports at a bearable cost. So when
a function starts, we look for lines whose names might lead to such a function. Only
those lines are watched, and their names are looked up again when they run. A read in a
branch that is not taken therefore does not count.
"""

import datetime
import dis
import functools
import glob
import inspect
import io
import os
import pathlib
import re
import time
import types
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._signature.bytecode import is_inside, span_of
from .._signature.guard import MISSING

CLOCK = "the clock"
FILE = "a file"
ENTROPY = "the operating system's random numbers"

_PATH_METHODS = (
    "exists",
    "glob",
    "is_dir",
    "is_file",
    "iterdir",
    "open",
    "read_bytes",
    "read_text",
    "rglob",
    "stat",
)
_READERS: list[tuple[str, object, Iterable[str]]] = [
    (CLOCK, time, ["asctime", "ctime", "gmtime", "localtime", "strftime"]),
    (CLOCK, time, ["monotonic", "perf_counter", "process_time", "time"]),
    (CLOCK, time, ["monotonic_ns", "perf_counter_ns", "process_time_ns", "time_ns"]),
    (CLOCK, datetime.datetime, ["now", "today", "utcnow"]),
    (FILE, io, ["open"]),
    (FILE, os, ["listdir", "read", "scandir", "stat", "walk"]),
    (FILE, os.path, ["exists", "getmtime", "getsize", "isdir", "isfile"]),
    (FILE, pathlib.Path, _PATH_METHODS),
    (FILE, glob, ["glob", "iglob"]),
    (FILE, np, ["fromfile", "genfromtxt", "load", "loadtxt", "memmap"]),
    (FILE, jnp, ["load"]),
    (FILE, zipfile, ["ZipFile"]),
    (ENTROPY, os, ["urandom"]),
    (ENTROPY, uuid, ["uuid1", "uuid4"]),
]
_READER_NAMES = frozenset(name for _, _, names in _READERS for name in names)
_SOURCE_BY_ID = {
    id(inspect.getattr_static(owner, name)): source
    for source, owner, names in _READERS
    for name in names
}
# The `open` and `read` of these are known by name, so that we need not import them.
_FILE_MODULES = ("bz2", "codecs", "configparser", "gzip", "lzma", "tarfile", "wave")
_FILE_METHODS = frozenset({"read", "readinto", "readline", "readlines"})
_FILE_TYPES = io.BufferedReader, io.BufferedRandom, io.FileIO, io.TextIOWrapper
_SAFETENSORS_READER = "safe_open"
_WRITING_MODE = re.compile(r"[wax][bt]?")

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CALL_STEPS = ("CALL", "KW_NAMES", "PRECALL")


class DottedName(NamedTuple):
    """An expression such as `np.load`, or the `.exists` of `Path(name).exists`."""

    variable: str | None  # None if the attributes are those of a computed value.
    attributes: tuple[str, ...]
    position: dis.Positions  # That of its last part.

    @property
    def last_part(self) -> str | None:
        return self.attributes[-1] if self.attributes else self.variable


Lines = dict[int, list[DottedName]]
"""The names that might read the clock or a file, by the number of their line."""


def suspect_lines(frame: types.FrameType, *, is_users: bool) -> Lines:
    """The lines to watch in a function that is starting.

    A library's code is searched only for `open`, so that its timers do not count.
    """
    body = frame.f_code
    if not is_users and {"open", _SAFETENSORS_READER}.isdisjoint(body.co_names):
        return {}
    lines: Lines = {}
    for name in _dotted_names(body):
        is_suspect = name.last_part in ("open", _SAFETENSORS_READER)
        if is_users and not is_suspect:
            is_suspect = name.last_part in _READER_NAMES | _FILE_METHODS
            is_suspect = is_suspect or _source_of(name, frame) is not None
        if is_suspect and name.position.lineno is not None:
            lines.setdefault(name.position.lineno, []).append(name)
    return lines


def source_read(frame: types.FrameType, names: Iterable[DottedName]) -> str | None:
    """What the names on a line that is about to run read, such as "the clock"."""
    for name in names:
        source = _source_of(name, frame)
        if source and not (source == FILE and _opens_for_writing(name, frame)):
            return source
    return None


@functools.lru_cache(maxsize=4096)
def _dotted_names(body: types.CodeType) -> list[DottedName]:
    """Every variable that some code loads, with the attributes that it takes of it."""
    names: list[DottedName] = []
    is_continued = False  # Whether the last instruction loaded a part of `names[-1]`.
    for step in dis.get_instructions(body):
        if step.opname == "EXTENDED_ARG" or step.positions is None:
            continue
        loaded = _variables_loaded(step)
        names += [DottedName(variable, (), step.positions) for variable in loaded]
        if step.opname in _ATTRIBUTE_LOADS:
            if is_continued:
                start = names.pop()
            else:
                start = DottedName(None, (), step.positions)
            attributes = (*start.attributes, step.argval)
            names.append(DottedName(start.variable, attributes, step.positions))
        is_continued = bool(loaded) or step.opname in _ATTRIBUTE_LOADS
    return names


def _variables_loaded(step: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction loads. From Python 3.13 there may be two."""
    if not any(load in step.opname for load in _VARIABLE_LOADS):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _variable_in(frame: types.FrameType, variable: str | None) -> object:
    for namespace in frame.f_locals, frame.f_globals, frame.f_builtins:
        if variable in namespace:
            return namespace[variable]
    return MISSING


def _values_along(name: DottedName, frame: types.FrameType) -> Iterator[object]:
    """The value of each part of a name, looked up without running the user's code."""
    value = _variable_in(frame, name.variable)
    yield value
    for attribute in name.attributes:
        if type(value) is types.ModuleType:
            value = vars(value).get(attribute, MISSING)
        elif value is not MISSING:
            value = inspect.getattr_static(value, attribute, MISSING)
        yield value


def _source_of(name: DottedName, frame: types.FrameType) -> str | None:
    """What a name would read if it were used now, such as `CLOCK`, or else None."""
    *owners, value = _values_along(name, frame)
    if value is MISSING:  # The owner is computed, as in `(folder / name).read_text()`.
        is_path_method = name.attributes and name.last_part in _PATH_METHODS
        return FILE if is_path_method and _is_called(name, frame) else None
    if name.last_part == _SAFETENSORS_READER:
        return FILE
    if issubclass(type(value), _FILE_TYPES):  # It is passed on, as to `json.load`.
        return FILE if getattr(value, "mode", None) in ("r", "rb", "rt") else None
    if name.last_part in _FILE_METHODS and owners:
        if issubclass(type(owners[-1]), _FILE_TYPES):
            return FILE
    function = _unbound(value)
    if name.last_part in ("open", "read") and type(function) is types.FunctionType:
        if function.__module__ in _FILE_MODULES:
            return FILE
    source = _SOURCE_BY_ID.get(id(function))
    if source and isinstance(function, type) and not _is_called(name, frame):
        return None  # As in `isinstance(x, np.memmap)`.
    return source


def _is_called(name: DottedName, frame: types.FrameType) -> bool:
    return _call_of(name, frame.f_code) is not None


def _unbound(value: object) -> object:
    """The function behind a partial or a bound method, as its class holds it."""
    if type(value) is functools.partial:
        return _unbound(value.func)
    if type(value) in (types.MethodType, staticmethod, classmethod):
        return _unbound(value.__func__)  # type: ignore[attr-defined]
    if type(value) is types.BuiltinMethodType and type(value.__self__) is type:
        return inspect.getattr_static(value.__self__, value.__name__, value)
    return value


def _call_of(name: DottedName, body: types.CodeType) -> list[dis.Instruction] | None:
    """The instructions between a name and its call, or None if it is not called."""
    steps = list(dis.get_instructions(body))
    start = max(i for i, step in enumerate(steps) if step.positions == name.position)
    for end in range(start + 1, len(steps)):
        # A call starts in the source where its function's name does.
        if span_of(steps[end].positions)[0] == span_of(name.position)[0]:
            is_call = steps[end].opname.startswith(_CALL_STEPS)
            return steps[start + 1 : end] if is_call else None
    return None


def _arguments_of(name: DottedName, frame: types.FrameType) -> Iterator[object]:
    """The arguments of a name's call. One that has to be computed is `MISSING`."""
    steps = _call_of(name, frame.f_code) or []
    for index, step in enumerate(steps):
        if any(is_inside(step, later) for later in steps[index + 1 :]):
            continue
        if variables := _variables_loaded(step):
            yield from (_variable_in(frame, variable) for variable in variables)
        else:
            yield step.argval if step.opname == "LOAD_CONST" else MISSING


def _opens_for_writing(name: DottedName, frame: types.FrameType) -> bool:
    """Whether a call such as `open(log, "a")` is given a mode that only writes."""
    *owners, _ = _values_along(name, frame)
    is_method = bool(owners) and type(owners[-1]) is not types.ModuleType
    arguments = list(_arguments_of(name, frame))
    options = arguments if is_method else arguments[1:]  # A function's first is a path.
    modes = (option for option in options if type(option) is str)
    takes_mode = name.last_part in ("open", "ZipFile")
    return takes_mode and any(map(_WRITING_MODE.fullmatch, modes))
