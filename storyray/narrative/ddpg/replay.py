"""The replay buffer: a ring of flat rows, so that a batch is one indexing operation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from storyray.narrative.ddpg.networks import AgentShape, Transitions


def as_rows(transitions: Transitions) -> Tensor:
    return torch.column_stack(list(vars(transitions).values()))


class ReplayBuffer:
    def __init__(self, shape: AgentShape, capacity: int) -> None:
        self._widths = [shape.state, shape.action, 1, shape.state, 1]
        self._rows = torch.empty(capacity, sum(self._widths))
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def __getitem__(self, indices: Tensor) -> Transitions:
        columns = self._rows[indices].split(self._widths, dim=1)
        states, actions, rewards, next_states, terminated = columns
        return Transitions(states, actions, rewards[:, 0], next_states, terminated[:, 0])

    def add(self, rows: Tensor) -> None:
        """Stores rows made by `as_rows`, overwriting the oldest once the buffer is full."""
        capacity = len(self._rows)
        indices = torch.arange(self._added, self._added + len(rows)) % capacity
        self._rows[indices[-capacity:]] = rows[-capacity:]
        self._added += len(rows)

    def state_dict(self) -> dict[str, Tensor]:
        return {"rows": self._rows[: len(self)], "added": torch.tensor(self._added)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._added = int(state["added"])
        self._rows[: len(self)] = state["rows"]
