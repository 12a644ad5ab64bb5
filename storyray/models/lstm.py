"""Runs an `nn.LSTM` over whole sequences, or one step at a time."""

import torch
from torch import Tensor, nn

from storyray.models.hardware import dense


def lstm_over(
    lstm: nn.LSTM, inputs: Tensor, initial: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Returns hidden states [N, length, H] for `inputs` [N, length, E], from `initial` or zeros."""
    # Autocast mishandles LSTMs. On a GPU it picks float16 whatever was asked for, and small
    # gradients vanish; cuDNN's float32 uses the tensor cores anyway. On a CPU it fails outright
    # where bfloat16 is emulated.
    device = inputs.device.type
    bfloat16 = device == "cpu" and torch.is_autocast_enabled(device)
    weights = [weight.bfloat16() if bfloat16 else weight for weight in lstm.parameters()]
    zeros = inputs.new_zeros(len(inputs), lstm.hidden_size)
    state = [part[None].to(weights[0].dtype) for part in initial or (zeros, zeros)]
    with torch.autocast(device, enabled=False):
        states, _, _ = torch.lstm(
            inputs.to(weights[0].dtype),
            state,
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=True,
        )
    return states


def lstm_with_cell(lstm: nn.LSTM, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the hidden states, and the cell state [N, H] after each row's last input in `mask`.

    The fused kernels give a cell state only at the end of the padding.
    """
    hidden = cell = last = inputs.new_zeros(len(inputs), lstm.hidden_size)
    states = []
    for position in range(inputs.shape[1]):
        hidden, cell = lstm_step(lstm, inputs[:, position], hidden, cell)
        last = torch.where(mask[:, position, None], cell, last)
        states.append(hidden)
    return torch.stack(states, dim=1), last


def lstm_step(lstm: nn.LSTM, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the next hidden and cell states, both [N, H]."""
    input_weight, hidden_weight, input_bias, hidden_bias = lstm.parameters()
    gates = dense(inputs, input_weight, input_bias).add_(dense(hidden, hidden_weight, hidden_bias))
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell
