"""Takes images into a vision-language model: first as token ids, and then as embeddings.

Each token of an image is a negative id that holds a key to the image and the token's index within it, so
samplers, batches and caches need know nothing of images. `ImageStore` makes those ids, and `Vision` embeds
them. The vision tower and its projector run on plain torch, in fp32.
"""

import logging
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, BatchFeature

from posttrain.core.errors import explaining_storage_errors
from posttrain.core.text import counted
from posttrain.data import UnusableRow
from posttrain.data.messages import ImageRef, find_image
from posttrain.model import ops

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


_PROJECTORS = ("multi_modal_projector", "connector")


class Vision:
    def __init__(self, model: Any, image_store: ImageStore) -> None:
        """The tower starts out frozen."""
        self._model, self._gallery = model, image_store
        self.tower = model.get_encoder(modality="image").requires_grad_(False)
        names = [name for name in _PROJECTORS if hasattr(model.base_model, name)]
        if not names:
            raise ValueError("its projector is not a module of its own")
        self.projector = getattr(model.base_model, names[0])
        self._features = _FeatureFile()

    def embed(self, tokens: Tensor, only_text: bool) -> Tensor:
        """Each image goes through alone, so that its embeddings do not depend on the batch."""
        embeddings: Tensor = self._model.get_input_embeddings()(tokens.clamp(min=0))
        if only_text or not len(rows := (tokens < 0).nonzero()[:, 0]):
            return embeddings
        keys, places = keys_and_places(tokens[rows])
        distinct, which = keys.unique(return_inverse=True)
        images = [self._embed_image(key).flatten(0, -2) for key in distinct.tolist()]
        starts = rows.new_tensor([0, *map(len, images)]).cumsum(0)
        return embeddings.index_copy(0, rows, ops.take(torch.cat(images), starts[which] + places))

    def _embed_image(self, key: int) -> Tensor:
        if next(self.tower.parameters()).requires_grad:
            return self.projector(self._see(key))
        if key not in self._features:
            with torch.no_grad():
                self._features.write(key, self._see(key).cpu())
        return self.projector(self._features.read(key).to(self._model.device))

    def _see(self, key: int) -> Tensor:
        """What the projector is given. Which of the tower's layers and tokens that is, the model decides."""
        given, pixels = list[Tensor](), BatchFeature(self._gallery.pixels(key)).to(self._model.device)
        with self.projector.register_forward_pre_hook(lambda module, inputs: given.extend(inputs)):
            self._model.get_image_features(**pixels)
        return given[0]


class _FeatureFile:
    """A frozen tower's features, in a temporary file: a few thousand images' would fill the memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, torch.Size]] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def write(self, key: int, features: Tensor) -> None:
        with explaining_storage_errors(
            f"cache image features in {tempfile.gettempdir()} (TMPDIR moves them)"
        ):
            start = self._file.seek(0, 2)
            self._file.write(features.contiguous().numpy().data)
        self._places[key] = start, features.shape

    def read(self, key: int) -> Tensor:
        start, shape = self._places[key]
        features = torch.empty(shape)
        self._file.seek(start)
        self._file.readinto(features.numpy().data)
        return features
