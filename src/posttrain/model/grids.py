"""The images of Qwen's models, whose tokens lie on a grid, and have a position on each of three axes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

GRID_FAMILIES = frozenset(["qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl"])


class GridProcessor:
    """Stands in for these models' own processors, which also take videos, and so need torchvision."""

    chat_template: str | None = None

    def __init__(self, location: str, image_id: int, trusted: bool) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=trusted)
        self.image_processor: Any = Qwen2VLImageProcessorPil.from_pretrained(location)
        self.image_token, self._image_id = self.tokenizer.convert_ids_to_tokens(image_id), image_id

    def __call__(self, images: list[list[Image.Image]], **_: object) -> dict[str, Tensor]:
        inputs = self.image_processor(images[0], return_tensors="pt")
        ones = torch.ones(1, self.grid_of(inputs).numel(), dtype=torch.int64)
        return {
            **inputs,
            "input_ids": ones * self._image_id,
            "attention_mask": ones,
            "mm_token_type_ids": ones,
        }

    def grid_of(self, inputs: Mapping[str, Any]) -> torch.Size:
        """Returns an image's height and width, in tokens."""
        return torch.Size((inputs["image_grid_thw"][0, 1:] // self.image_processor.merge_size).tolist())

    def save_pretrained(self, folder: object) -> None:
        """The tokenizer saves the processor's files as they came, with the settings for videos."""


class Positions:
    """An image starts at the next position, and text goes on after the longer of its sides."""

    def __init__(self, grid_of: Callable[[int], torch.Size]) -> None:
        """`grid_of` is given an image's first token."""
        self._grid_of = grid_of
        self._shifts_in = functools.lru_cache(1024)(self._work_out)

    def shifts(self, slot_mapping: Tensor, with_images: Mapping[int, Sequence[int]]) -> Tensor:
        """Returns [tokens, 3]: each token's positions, less its place in its sequence.

        `with_images` has the ids of each prompt or response that holds an image, by its first slot.
        """
        prompt_slots, prompt_lengths, own_slots, indices = slot_mapping.cpu().unbind(1)
        shifts = torch.zeros(len(indices), 3, dtype=torch.int64)
        for slot, ids in with_images.items():
            table, own = self._shifts_in(tuple(ids)), own_slots == slot
            shifts[own] += table[indices[own]]
            shifts[(prompt_slots == slot) & (prompt_lengths > 0)] += table[-1]
        return shifts

    def _work_out(self, ids: tuple[int, ...]) -> Tensor:
        """The last row is for whatever follows these ids."""
        positions, position = list[tuple[int, int, int]](), 0
        while len(positions) <= len(ids):
            at = len(positions)
            height, width = self._grid_of(ids[at]) if at < len(ids) and ids[at] < 0 else (1, 1)
            positions += [(position, position + y, position + x) for y in range(height) for x in range(width)]
            position += max(height, width)
        return (torch.tensor(positions) - torch.arange(len(positions))[:, None])[: len(ids) + 1]
