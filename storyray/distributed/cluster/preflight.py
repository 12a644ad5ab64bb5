"""Refuses, before Ray starts, settings that this machine can never run.

Sizes are lower bounds, so nothing that could fit is refused.
"""

from storyray.cores import usable_cores
from storyray.distributed.cluster import placement
from storyray.distributed.compat import get_system_memory
from storyray.distributed.session import usable_gpus
from storyray.endings.settings import EndingSettings
from storyray.errors import StoryrayError
from storyray.models.rollouts import count_forks
from storyray.narrative.settings import NarrativeSettings
from storyray.narrative.skipgram import THEME_WIDTH
from storyray.systems.recipes import AnySettings

_PROCESS_BYTES = 200e6  # of a Ray worker that has imported torch, without the pages that it shares
_SHORT_ENDING = 8  # tokens, for a limit that is still to be fitted to the stories


def check_roles_fit(settings: AnySettings) -> None:
    """Raises unless a private Ray has the CPUs, the GPUs and the memory to start every process."""
    if isinstance(settings, NarrativeSettings):
        counts = {"resources.runners": settings.resources.runners}
        placement.runner_cpus(settings.resources.runners, _this_machine())
    else:
        roles = placement.ROLES
        counts = {f"resources.{r}.count": getattr(settings.resources, r).count for r in roles}
        placement.make_plan(settings.resources, _this_machine(), take_turns=True)
    total, largest = sum(counts.values()), max(counts, key=lambda key: counts[key])
    _require_memory(total * _PROCESS_BYTES, f"{total} processes", largest)


def check_trial_fits(cpus: float, gpus: float) -> None:
    """Raises unless a private Ray has the CPUs and the GPUs for one trial of a sweep."""
    placement.trial_slots(cpus, gpus, _this_machine())


def check_buffers_fit(settings: AnySettings) -> None:
    """Raises if a step's rollouts, or the replay buffer, are larger than this machine's memory."""
    if isinstance(settings, NarrativeSettings):
        _require_memory(_replay_bytes(settings), "The replay buffer", "ddpg.replay")
    else:
        keys = "adversarial.rollouts or adversarial.batch_size"
        _require_memory(_rollout_bytes(settings), "The rollouts of one step", keys)


def _this_machine() -> placement.Capacity:
    return placement.Capacity([placement.Node(usable_cores(), usable_gpus())], private=True)


def _replay_bytes(settings: NarrativeSettings) -> int:
    """A transition is two states, an action, a reward and a flag, in float32."""
    action = settings.skipgram.width + THEME_WIDTH * settings.skipgram.whole_story + 1
    story = settings.story
    state = action + 3 if story.state == "summary" else action * story.max_events
    return 4 * settings.ddpg.replay * (2 * state + action + 2)


def _rollout_bytes(settings: EndingSettings) -> int:
    """Every completion at every fork is kept as a row of tokens, of two bytes or more each."""
    length, adversarial = settings.data.max_ending_tokens or _SHORT_ENDING, settings.adversarial
    forks = count_forks(length, adversarial.effective_stride)
    return 2 * adversarial.batch_size * forks * adversarial.effective_rollouts * length


def _require_memory(needed: float, what: str, keys: str) -> None:
    if needed > (memory := get_system_memory()):
        raise StoryrayError(
            f"{what} would take at least {needed / 1e9:,.0f} GB of memory, and this machine has "
            f"{memory / 1e9:,.0f} GB. Lower {keys}."
        )
