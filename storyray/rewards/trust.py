"""Remembers which reward functions this user has trained with, and from which folder.

A run's settings can name any function, such as `subprocess:run`, and anyone may have written them.
So a run's function is called only if this user chose it. It is imported from the folder in which
they did so, since the working folder may be a stranger's, with a module of the same name.
"""

import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from storyray.config.rewards import Reward
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)


def remember_functions(rewards: Mapping[str, Reward]) -> None:
    """Notes that the user has chosen to run the functions of `rewards` in the working folder."""
    here = os.fsencode(Path.cwd())
    for function in filter(None, (reward.function for reward in rewards.values())):
        try:
            (notes := _notes_on(function)).mkdir(mode=0o700, parents=True, exist_ok=True)
            (notes / hashlib.sha256(here).hexdigest()).write_bytes(here)
        except OSError as error:  # training does not depend on the note
            log.warning(f"`score` will need --trust-functions to run {function} ({error}).")


def trusted_folder(function: str) -> Path:
    """Returns the folder to import `function` from. Raises if the user never trained with it."""
    noted = (os.fsdecode(note.read_bytes()) for note in _notes_on(function).glob("*"))
    # A note is empty while it is being written, and that must not read as the working folder.
    folders = sorted(Path(folder) for folder in noted if folder and Path(folder).is_dir())
    if Path.cwd() in folders:
        return Path.cwd()
    if len(folders) == 1:
        return folders[0]
    reason = (
        f"You have trained with that name in several folders, such as {folders[0]}. Work in the "
        "right one, or add --trust-functions to import it from this one."
        if folders
        else "You have not trained with it on this machine, and it could do anything. If you trust "
        "it, add --trust-functions."
    )
    raise StoryrayError(f"The run's settings name the function {function}. {reason}")


def _notes_on(function: str) -> Path:
    """Returns a folder with a file for each place in which `function` was used."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "storyray" / "functions" / hashlib.sha256(function.encode()).hexdigest()
