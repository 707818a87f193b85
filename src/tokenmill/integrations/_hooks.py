"""Checks that the installed Trainer still has the hooks that ours uses.

An override of a method that is gone is never called, and training would go on without it.
"""

import inspect
from typing import Any, NoReturn

import transformers

from tokenmill.errors import TokenmillError

_TESTED = "5.27"
# The private methods that ours calls or overrides, and how many arguments it gives them.
_PRIVATE = {"_save_checkpoint": 3, "_get_output_dir": 2, "_prepare_inputs": 2}


def check_hooks(subclass: type) -> None:
    """Refuse a base class that lacks a public member of the subclass, or a private method."""
    for name in vars(subclass):
        if not name.startswith("_"):
            require_attribute(transformers.Trainer, name)
    for name, count in _PRIVATE.items():
        require_attribute(transformers.Trainer, name)
        try:
            inspect.signature(getattr(transformers.Trainer, name)).bind(*range(count))
        except TypeError:
            _refuse(f"has changed the parameters of {name}")


def require_attribute(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        _refuse(f"has no {name}")


class StateWasSaved(transformers.TrainerCallback):
    """Stops a run whose checkpoints could not be resumed."""

    step: int | None = None  # whose checkpoint last got the loader's state

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.step != state.global_step:
            raise TokenmillError(
                f"The checkpoint of step {state.global_step:,} lacks the loader's state, since it "
                "was made without this Trainer's _save_checkpoint(). If you override that, call "
                f"super(). Otherwise upgrade tokenmill, or install transformers {_TESTED}."
            )


def _refuse(problem: str) -> NoReturn:
    raise TokenmillError(
        f"The Trainer of transformers {transformers.__version__} {problem}, which tokenmill's "
        f"needs. Upgrade tokenmill, or install transformers {_TESTED}, with which it is tested."
    )
