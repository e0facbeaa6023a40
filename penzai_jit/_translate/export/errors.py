"""Why a module cannot be translated, in words that name it and a fix."""

from torch.nn import Module

from ..program import Names

TORCH_ERRORS = (
    AssertionError,
    AttributeError,
    IndexError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""What torch and models raise for a shape or for code that an export cannot follow."""

EVAL = "If that is dropout, call `.eval()` on the model first."


def summary_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"


class UntranslatableError(NotImplementedError):
    """A refusal on its way to `translate_torch`, which words it with `explained`.

    Attributes:
        reason: It continues a sentence that starts with the module's name.
        fix: Advice, apart from `in_torch`.
        can_stay_in_torch: Whether `in_torch` would help.
        path: The module at fault, once that is known.
    """

    def __init__(
        self, reason: str, fix: str = "", *, can_stay_in_torch: bool = True
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix
        self.can_stay_in_torch = can_stay_in_torch
        self.path: Names | None = None

    def at(self, path: Names) -> "UntranslatableError":
        """Blames the module at `path`, unless one has been blamed already."""
        if self.path is None:
            self.path = path
        return self

    def explained(self, root: Module) -> NotImplementedError:
        name = ".".join(self.path or ())
        kind = type(root.get_submodule(name)).__name__
        if name:
            title = f"its {kind} {name!r}"
            keep = f"pass `in_torch=[{name!r}]`, and a `FromTorch` runs in its place."
        else:
            title = "its own `forward`"
            keep = (
                "move that code to a submodule and name it in `in_torch`, or run the "
                "whole model with `pj.FromTorch`."
            )
        if not self.can_stay_in_torch:
            fix = self.fix
        elif self.fix:
            fix = f"{self.fix} Or {keep}"
        else:
            fix = keep[0].upper() + keep[1:]
        cause = f"Cannot translate this {type(root).__name__}: {title} {self.reason}."
        return NotImplementedError(f"{cause}\n{fix}")
