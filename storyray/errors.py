"""The errors that a user can put right."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_NO_GPU_MEMORY = re.compile(r"CUDA (error: )?out of memory|CU\w+_ALLOC\w*_FAILED")
_NO_MEMORY = re.compile(
    r"MemoryError|ObjectStoreFullError|(Cannot|can't) allocate memory|not enough memory|bad_alloc"
)
_ROLES = {
    "RayTrainWorker": "trainer",
    "SamplerActor": "sampler",
    "ScorerActor": "scorer",
    "EnvRunner": "env runner",
    "ImplicitFunc": "trial",
}


class StoryrayError(Exception):
    """An error whose message says what is wrong and what to change. It shows no traceback."""


def diverged(what: str) -> StoryrayError:
    return StoryrayError(
        f"Training diverged: {what} is not finite. Nothing of that was saved. Try a lower learning "
        "rate or reward weight, with another --out."
    )


class OutOfMemory(StoryrayError):
    """A process ran out of memory. Trying again with the same settings would not help."""

    def __init__(self, role: str | None = None, on_gpu: bool = False) -> None:
        super().__init__(role, on_gpu)
        self.role, self.on_gpu = role, on_gpu

    def __str__(self) -> str:
        who = f"The {self.role}" if self.role else "storyray"
        return f"{who} ran out of {'GPU memory' if self.on_gpu else 'memory'}."


@contextmanager
def catching_memory_errors(role: str | None = None) -> Iterator[None]:
    """Turns the allocation errors of Python, NumPy, Arrow, torch and Ray into `OutOfMemory`.

    They are recognised by their text, since torch raises a plain `RuntimeError` for most of them.
    """
    try:
        yield
    except OutOfMemory as error:
        raise OutOfMemory(error.role or role, error.on_gpu) from error
    except StoryrayError:
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if not ((on_gpu := bool(_NO_GPU_MEMORY.search(text))) or _NO_MEMORY.search(text)):
            raise
        raise OutOfMemory(role_named_in(text) or role, on_gpu) from error


def role_named_in(text: str) -> str | None:
    """Returns the role of the last actor in a message from Ray, which is where the error began."""
    names = re.findall("|".join(_ROLES), text)
    return _ROLES[names[-1]] if names else None
