"""A frozen causal language model that reads many endings of one context.

The context and its endings are packed into one row as a trie, with a mask that lets each token
attend only to its ancestors. So the context, and every prefix that endings share, is read once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware, packed_dense
from storyray.models.huggingface import loading

Tokens = Sequence[int]

_CONTEXT_TOKENS, _ENDING_TOKENS = 512, 256
_PACKED_TOKENS = 512  # of endings in one row, beyond which attention costs more than sharing saves
_USUAL_ROWS = 128
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


@dataclass
class _Trie:
    """One packed row: a context's tokens, and then each distinct prefix of some endings."""

    context: Tokens
    tokens: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each ending's index, where the context's last token and then its own tokens are."""
    _children: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, index: int, ending: Tokens) -> None:
        path = self.paths[index] = [len(self.context) - 1]
        for token in ending:
            if (path[-1], token) not in self._children:
                self._children[path[-1], token] = len(self.context) + len(self.tokens)
                self.tokens.append(token)
            path.append(self._children[path[-1], token])

    def inputs(self, device: torch.device) -> dict[str, Any]:
        ids, start = torch.tensor([[*self.context, *self.tokens]]), len(self.context)
        inputs = {"input_ids": ids}
        if len(self.paths) > 1:  # one ending is plain text, which any model can read
            visible = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
            visible[start:, start:] = torch.eye(len(self.tokens), dtype=torch.bool)
            for (parent, _), child in self._children.items():
                visible[child] |= visible[parent]
            inputs["position_ids"] = visible.sum(1)[None] - 1
            inputs["attention_mask"] = (~visible * torch.finfo(torch.float32).min)[None, None]
        return {name: part.to(device) for name, part in inputs.items()} | {"use_cache": False}


class EndingReader:
    """Gives the log-probabilities or the hidden states of endings' tokens."""

    def __init__(self, name: str, hardware: Hardware, depth: int | None = None) -> None:
        """With `depth`, the model keeps only that many layers, and its logits mean nothing."""
        self.name, self._tokenizer = name, loading.load_tokenizer(name)
        self.model = model = loading.load_model(name, loading.CAUSAL).to(hardware.device)
        bos = self._tokenizer.bos_token_id
        self._bos = self._tokenizer.eos_token_id if bos is None else bos
        loading.require_embeddings(name, self._tokenizer, model, self._bos)
        if self._bos is None or self._is_bidirectional():
            raise StoryrayError(
                f"{name} is not a causal language model. Choose one that reads from left to "
                "right, such as HuggingFaceTB/SmolLM2-135M."
            )
        limit, config = loading.max_positions(model.config), model.config.get_text_config()
        self._ending_tokens = min(_ENDING_TOKENS, limit // 2)
        self._context_tokens = min(_CONTEXT_TOKENS, limit - self._ending_tokens - 1)
        # A packed row must fit in any sliding window, which the trie's mask does not model.
        self._max_row = min(limit, *(getattr(config, key, None) or limit for key in _WINDOWS))
        if depth is not None:
            stacks = (part for part in model.modules() if isinstance(part, nn.ModuleList))
            self._layers = max(stacks, key=lambda stack: len(list(stack.parameters())))
            del self._layers[depth:]
        if not self._can_pack():
            self._max_row = 0
        for module in model.modules():
            if type(module) is nn.Linear:
                module.forward = _packed(module, hardware.dtype)  # type: ignore[method-assign,assignment]

    def encode_context(self, text: str) -> list[int]:
        """Returns BOS and the end of `text`. With no text, it is BOS alone."""
        return [self._bos, *self._encode(text)[-self._context_tokens :]]

    def encode_ending(self, text: str, after_context: bool = True) -> list[int]:
        """Returns at least one token, even for an ending whose bytes formed no text."""
        before = "It is." if after_context else ""  # some tokenizers would double a leading space
        tokens = self._encode(f"{before} {text}" if before else text)[len(self._encode(before)) :]
        return tokens[: self._ending_tokens] or [self._bos]

    @torch.no_grad()
    def log_probs(self, context: Tokens, endings: Sequence[Tokens]) -> list[Tensor]:
        """Returns the log-probability of each token of each ending."""
        found: dict[int, Tensor] = {}
        for trie in self._tries(context, [ending[:-1] for ending in endings]):
            kept, inputs = len(trie.tokens) + 1, trie.inputs(self.model.device)
            logits = self.model(**inputs, logits_to_keep=kept).logits[0, -kept:].log_softmax(1)
            for index, path in trie.paths.items():
                rows = [position - path[0] for position in path]
                found[index] = logits[rows, list(endings[index])].cpu()
        return [found[index] for index in range(len(endings))]

    @torch.no_grad()
    def hidden_states(
        self, context: Tokens, endings: Sequence[Tokens], layers: Sequence[int]
    ) -> list[Tensor]:
        """Returns the outputs of `layers` at each ending's tokens, as [tokens, layers, width].

        Layers are counted from 1, in ascending order, and up to the reader's `depth`.
        """
        found, outputs = dict[int, Tensor](), list[Tensor]()

        def keep(layer: nn.Module, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            outputs.append((output[0] if isinstance(output, tuple) else output)[0])

        # `output_hidden_states` would pass the last layer's through the model's final norm.
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._layers[layer - 1].register_forward_hook(keep))
            for trie in self._tries(context, endings):
                outputs.clear()
                self.model(**trie.inputs(self.model.device), logits_to_keep=1)
                states = torch.stack(outputs, dim=1).cpu()
                found |= {index: states[path[1:]] for index, path in trie.paths.items()}
        return [found[index] for index in range(len(endings))]

    def _tries(self, context: Tokens, endings: Sequence[Tokens]) -> Iterator[_Trie]:
        """Packs the endings into as few rows as fit. Sorting puts shared prefixes together."""
        room, trie = min(_PACKED_TOKENS, self._max_row - len(context)), _Trie(context)
        for index in sorted(range(len(endings)), key=lambda index: list(endings[index])):
            if trie.paths and len(trie.tokens) + len(endings[index]) > room:
                yield trie
                trie = _Trie(context)
            trie.add(index, endings[index])
        if trie.paths:
            yield trie

    def _encode(self, text: str) -> list[int]:
        encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        return list(encoded["input_ids"])

    def _is_bidirectional(self) -> bool:
        ids = torch.tensor([[5, 1, 4, 2], [5, 1, 4, 3]], device=self.model.device)
        first, second = self.model(input_ids=ids, use_cache=False).logits[:, :-1]
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-5)

    def _can_pack(self) -> bool:
        """Tests packing, since a model that ignores the mask or the positions raises no error."""
        context = self.encode_context("She lost her cat.")
        endings = [self.encode_ending(text) for text in ("It came home.", "He left.", "It was.")]
        expected = torch.cat([self.log_probs(context, [ending])[0] for ending in endings])
        try:
            packed = torch.cat(self.log_probs(context, endings))
        except (IndexError, RuntimeError, TypeError, ValueError):  # it takes no such mask
            return False
        return torch.allclose(packed, expected, rtol=0, atol=1e-3)


@torch.no_grad()
def _packed(layer: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Returns the layer's product in `dtype`. All else stays in float32, which costs little."""
    bias = None if layer.bias is None else layer.bias.to(dtype)
    product = packed_dense(layer.weight.to(dtype), bias, _USUAL_ROWS)
    return lambda inputs: product(inputs.to(dtype)).to(inputs.dtype)
