"""Why a module cannot be translated, in words that name it and a fix."""

from torch.nn import Module

from ..program import Names

TORCH_ERRORS = (
    *(AssertionError, AttributeError, IndexError),
    *(RuntimeError, TypeError, ValueError),
)
"""What torch and models raise for a shape or for code that an export cannot follow."""

EVAL = "If that is dropout, call `.eval()` on the model first."


def summary_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"


class UntranslatableError(NotImplementedError):
    """`reason` continues a sentence that starts with the module's name."""

    def __init__(
        self, reason: str, fix: str = "", *, can_stay_in_torch: bool = True
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix
        self.can_stay_in_torch = can_stay_in_torch
        self.path: Names | None = None

    def at(self, path: Names) -> "UntranslatableError":
        self.path = path if self.path is None else self.path
        return self

    def explained(self, root: Module) -> NotImplementedError:
        name = ".".join(self.path or ())
        kind = type(root.get_submodule(name)).__name__
        title = f"its {kind} {name!r}" if name else "its own `forward`"
        keep = (
            f"pass `in_torch=[{name!r}]`, and a `FromTorch` runs in its place."
            if name
            else "move that code to a submodule and name it in `in_torch`, or run the "
            "whole model with `pj.FromTorch`."
        )
        fix = f"{self.fix} Or {keep}" if self.fix else keep[0].upper() + keep[1:]
        fix = fix if self.can_stay_in_torch else self.fix
        cause = f"Cannot translate this {type(root).__name__}: {title} {self.reason}."
        return NotImplementedError(f"{cause}\n{fix}")
