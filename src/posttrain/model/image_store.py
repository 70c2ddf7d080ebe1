"""Images as token ids, so that samplers, batches and caches need know nothing of them.

Each of an image's tokens is a negative id that holds the image's digest and the token's place in it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from PIL import Image
from torch import Tensor
from transformers import AutoProcessor

from posttrain.core.text import counted
from posttrain.data import UnusableRow
from posttrain.data.images import ImageRef, find_image

logger = logging.getLogger(__name__)

_PLACE_BITS, _KEY_BITS = 16, 46
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def keys_and_places(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ~ids >> _PLACE_BITS, ~ids & (1 << _PLACE_BITS) - 1


class ImageStore:
    def __init__(self, processor: Any, image_id: int) -> None:
        self.processor, self._image_id = processor, image_id
        self._mark = str(processor.image_token)
        self._mark_id = processor.tokenizer.convert_tokens_to_ids(self._mark)
        self._images: dict[int, ImageRef] = {}
        self._layouts: dict[tuple[int, int], list[int]] = {}
        self._told_of_shrinking = False

    @classmethod
    def load(cls, location: str, image_id: int, split_images: bool, trusted: bool) -> Self:
        processor = AutoProcessor.from_pretrained(location, trust_remote_code=trusted)
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = split_images
        return cls(processor, image_id)

    def knows(self, token: int) -> bool:
        return ~token >> _PLACE_BITS in self._images

    def expand(self, ids: Sequence[int], image_refs: Sequence[Any]) -> list[list[int]]:
        """Each id alone, or for a placeholder, the tokens of the next picture."""
        if (marks := sum(each == self._mark_id for each in ids)) != len(image_refs):
            raise UnusableRow(
                f"{counted(len(image_refs), 'image')} for {counted(marks, self._mark + ' placeholder')}"
            )
        waiting = (each if isinstance(each, ImageRef) else find_image(each, Path()) for each in image_refs)
        return [self._tokens(next(waiting)) if each == self._mark_id else [each] for each in ids]

    def pixels(self, key: int) -> dict[str, Any]:
        """What the vision tower takes."""
        inputs = self._process(self._images[key].open())
        return {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}

    def dummy_input(self) -> tuple[list[int], dict[str, Any]]:
        """A prompt of one image: as our ids, and as the inputs of the `transformers` model."""
        image_ref = find_image(Image.radial_gradient("L"), Path())
        inputs = self._process(image_ref.open())
        del inputs["attention_mask"]
        return self._tokens(image_ref), inputs

    def _tokens(self, image_ref: ImageRef) -> list[int]:
        key = int(image_ref.digest, 16) % (1 << _KEY_BITS)
        while self._images.setdefault(key, image_ref) != image_ref:
            key = (key + 1) % (1 << _KEY_BITS)
        layout = self._layout(image_ref.size)
        places = iter(range(len(layout)))
        return [~(key << _PLACE_BITS | next(places)) if each == self._image_id else each for each in layout]

    def _layout(self, size: tuple[int, int]) -> list[int]:
        if size not in self._layouts:
            images = self.processor.image_processor
            whole = getattr(images, "do_image_splitting", None) is False
            tile = (getattr(images, "max_image_size", None) or {}).get("longest_edge", max(size))
            if whole and max(size) > 2 * tile and not self._told_of_shrinking:
                self._told_of_shrinking = True
                logger.warning(
                    "Images as large as %d x %d are shrunk to %d pixels. --split-images tiles them.",
                    *size,
                    tile,
                )
            if whole and self._layouts:  # one tile has the same tokens at any size
                return next(iter(self._layouts.values()))
            self._layouts[size] = self._process(Image.new("RGB", size))["input_ids"][0].tolist()
        return self._layouts[size]

    def _process(self, image: Image.Image) -> dict[str, Any]:
        try:
            return dict(
                self.processor(
                    text=[self._mark], images=[[image]], add_special_tokens=False, return_tensors="pt"
                )
            )
        except ValueError as error:
            raise UnusableRow(
                f"the model cannot take an image of {image.width} x {image.height} ({error})"
            ) from None
