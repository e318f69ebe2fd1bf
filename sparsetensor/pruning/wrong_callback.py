"""A helpful error for a trainer that is given a pruner as a callback, or another trainer's callback."""

from typing import TYPE_CHECKING, NoReturn


class ExplainsWrongCallback:
    """A base class that adds advice to the error of a trainer which looks for a hook that is not there.

    Trainers do not check the class of a callback, so the missing hook is the first sign of the mistake.
    """

    _callback_advice = (
        "If it is among a trainer's callbacks, pass PruningCallback(pruner) instead, from "
        "sparsetensor.integrations.huggingface for Hugging Face's Trainer, or from "
        "sparsetensor.integrations.lightning for Lightning's"
    )

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            is_hook = name.startswith("on_") or name in ("setup", "state_key")
            advice = f". {self._callback_advice}" if is_hook else ""
            message = f"{type(self).__name__!r} object has no attribute {name!r}{advice}"
            raise AttributeError(message, name=name, obj=self)
