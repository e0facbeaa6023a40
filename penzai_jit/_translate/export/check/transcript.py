"""The values of a model's calls on the example, kept alike for torch and for JAX."""

import collections
from collections.abc import Callable
from typing import Literal, NamedTuple

from ...._base.aliases import Args, Kwargs
from ...._interop.convert import library_of
from ...program import Names
from ...structure import Template, leaves_of, template_of
from ..modules import ModuleTree

CALLS = 2
"""The second call shows state that has drifted in the first."""


class Key(NamedTuple):
    """Says which array or number of a transcript is meant.

    Attributes:
        call: Counts the calls of the whole model from 0.
        path: The module whose argument, result or weight it is.
        turn: How often that module had run before, in this call.
        entry: The place inside the arguments or the result, or the weight's name.
        author: The module whose code made the value. For an argument it is the caller.
    """

    call: int
    path: Names
    turn: int
    part: Literal["argument", "result", "weight"]
    entry: str
    author: Names


def weight_key(name: Names) -> Key:
    """The key for a weight's value after the last call."""
    holder = name[:-1]
    return Key(CALLS - 1, holder, turn=0, part="weight", entry=name[-1], author=holder)


class Transcript:
    """The values of a run in order, from reports of each module's start and end.

    It always keeps what leaves the translated code: the model's result, and the
    arguments of the modules that stay in torch. With `has_submodules` it also keeps the
    arguments and results of all the others.

    Attributes:
        values: Arrays and numbers. The weights that changed come last.
        results_in_torch: For each call, and each module that stays in torch, templates
            of its results, with the arrays in them.
    """

    def __init__(
        self,
        tree: ModuleTree,
        *,
        has_submodules: bool,
        copy: Callable[[object], object],
    ) -> None:
        self.values: dict[Key, object] = {}
        self.results_in_torch: dict[tuple[int, Names], list[Template]] = {}
        self.call = -1
        self._tree = tree
        self._has_submodules = has_submodules
        self._copy = copy
        self._turns = collections.Counter[Names]()
        # None stands for a call that has no layer of its own in the translation.
        self._running: list[tuple[Names, int | None]] = []

    @property
    def path(self) -> Names:
        """The path of the module that is running, or was when an error came."""
        return self._running[-1][0] if self._running else ()

    def next_call(self) -> None:
        self.call += 1
        self._turns.clear()

    def start(self, path: Names, args: Args, kwargs: Kwargs) -> None:
        caller = self.path
        is_recursive = any(path == outer for outer, _ in self._running)
        if is_recursive or any(outer in self._tree.kept for outer, _ in self._running):
            self._running.append((path, None))
            return
        turn = self._turns[path]
        self._turns[path] += 1
        self._running.append((path, turn))
        if path in self._tree.kept or (path and self._has_submodules):
            arguments = self._template(dict(enumerate(args)) | kwargs)
            for entry, x in leaves_of(arguments):
                if library_of(x):
                    key = Key(
                        self.call, path, turn, "argument", entry=entry, author=caller
                    )
                    self.values[key] = x

    def end(self, path: Names, result: object) -> None:
        while self.path != path:  # That module raised, and its caller went on.
            self._running.pop()
        _, turn = self._running.pop()
        if turn is None:
            return
        if path in self._tree.kept:
            results = self.results_in_torch.setdefault((self.call, path), [])
            results.append(self._template(result))
        elif self._has_submodules or not path:
            for entry, x in leaves_of(self._template(result)):
                if library_of(x) or isinstance(x, (int, float, complex)):
                    key = Key(self.call, path, turn, "result", entry=entry, author=path)
                    self.values[key] = x

    def _template(self, tree: object) -> Template:
        def copied(x: object) -> object:
            return self._copy(x) if library_of(x) else NotImplemented

        return template_of(tree, copied)
