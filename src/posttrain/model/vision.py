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
from posttrain.model.grids import GRID_FAMILIES, GridProcessor, Positions

logger = logging.getLogger(__name__)


TEXT_ONLY_FAMILIES = frozenset(["gemma3", "gemma4"])
"""Their images need what our kernels lack, such as attention to later tokens. Only their text is trained."""

_INDEX_BITS, _KEY_BITS = 16, 46


_PROJECTORS = ("multi_modal_projector", "connector")
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def _keys_and_indices(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ~ids >> _INDEX_BITS, ~ids & (1 << _INDEX_BITS) - 1


class ImageStore:
    def __init__(self, processor: Any, image_id: int) -> None:
        self.processor, self._image_id = processor, image_id
        self._placeholder = str(processor.image_token)
        self._placeholder_id = processor.tokenizer.convert_tokens_to_ids(self._placeholder)
        self._images: dict[int, ImageRef] = {}
        self._layouts: dict[tuple[int, int], list[int]] = {}
        self._grids: dict[tuple[int, int], torch.Size] = {}
        self._told_of_shrinking = False

    @classmethod
    def load(cls, location: str, config: Any, split_images: bool, trusted: bool) -> Self:
        image_id = config.image_token_id
        if config.model_type in GRID_FAMILIES:
            return cls(GridProcessor(location, image_id, trusted), image_id)
        processor = AutoProcessor.from_pretrained(location, trust_remote_code=trusted)
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = split_images
        return cls(processor, image_id)

    def knows(self, token: int) -> bool:
        return ~token >> _INDEX_BITS in self._images

    def expand(self, ids: Sequence[int], image_refs: Sequence[Any]) -> list[list[int]]:
        """Returns a list for each id: the id itself, or for a placeholder, its image's tokens."""
        if (marks := sum(each == self._placeholder_id for each in ids)) != len(image_refs):
            placeholders = counted(marks, f"{self._placeholder} placeholder")
            raise UnusableRow(f"{counted(len(image_refs), 'image')} for {placeholders}")
        waiting = (each if isinstance(each, ImageRef) else find_image(each, Path()) for each in image_refs)
        return [self._tokens(next(waiting)) if each == self._placeholder_id else [each] for each in ids]

    def pixels(self, key: int) -> dict[str, Any]:
        """Returns the vision tower's inputs for the image with this key."""
        inputs = self._process(self._images[key].open())
        return {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}

    def grid(self, token: int) -> torch.Size:
        return self._grids[self._images[~token >> _INDEX_BITS].size]

    def dummy_input(self) -> tuple[list[int], dict[str, Any]]:
        """Returns a prompt of one test image, as our ids and as inputs for `transformers`."""
        image_ref = find_image(Image.radial_gradient("L"), Path())
        inputs = self._process(image_ref.open())
        del inputs["attention_mask"]
        return self._tokens(image_ref), inputs

    def _tokens(self, image_ref: ImageRef) -> list[int]:
        key = int(image_ref.digest, 16) % (1 << _KEY_BITS)
        while self._images.setdefault(key, image_ref) != image_ref:
            key = (key + 1) % (1 << _KEY_BITS)
        layout = self._layout(image_ref.size)
        indices = iter(range(len(layout)))
        return [~(key << _INDEX_BITS | next(indices)) if each == self._image_id else each for each in layout]

    def _layout(self, size: tuple[int, int]) -> list[int]:
        """Returns the ids that the processor puts in place of an image of this size."""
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
            inputs = self._process(Image.new("RGB", size))
            self._layouts[size] = inputs["input_ids"][0].tolist()
            if isinstance(self.processor, GridProcessor):
                self._grids[size] = self.processor.grid_of(inputs)
        return self._layouts[size]

    def _process(self, image: Image.Image) -> dict[str, Any]:
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(self.processor(text=[self._placeholder], images=[[image]], **options))
        except ValueError as error:
            size = f"{image.width} x {image.height}"
            raise UnusableRow(f"the model cannot take an image of {size} ({error})") from None


class Vision:
    def __init__(self, model: Any, image_store: ImageStore) -> None:
        """The tower starts out frozen."""
        self._model, self._image_store = model, image_store
        self.tower = model.get_encoder(modality="image").requires_grad_(False)
        names = [name for name in _PROJECTORS if hasattr(model.base_model, name)]
        self.positions = Positions(image_store.grid) if model.config.model_type in GRID_FAMILIES else None
        if not (names or self.positions):
            raise ValueError("its projector is not a module of its own")
        # Qwen's projectors are inside its tower.
        self.projector = getattr(model.base_model, names[0]) if names else torch.nn.Identity()
        self._features = _FeatureFile()

    def embed(self, tokens: Tensor, only_text: bool) -> dict[str, Any]:
        """Returns the decoder's inputs. Images are encoded singly, so the batch has no effect."""
        embeddings: Tensor = self._model.get_input_embeddings()(tokens.clamp(min=0))
        if only_text or not len(rows := (tokens < 0).nonzero()[:, 0]):
            return {"inputs_embeds": embeddings[None]}
        keys, indices = _keys_and_indices(tokens[rows])
        distinct, which = keys.unique(return_inverse=True)
        images = [self._embed_image(key).flatten(0, -2) for key in distinct.tolist()]
        starts = rows.new_tensor([0, *map(len, images)]).cumsum(0)
        features, *deeper = ops.take(torch.cat(images), starts[which] + indices).split(embeddings.shape[1], 1)
        inputs = {"inputs_embeds": embeddings.index_copy(0, rows, features)[None]}
        # Qwen3-VL adds more of the tower's features after each of its first layers.
        added = {"visual_pos_masks": (tokens < 0)[None], "deepstack_visual_embeds": deeper}
        return inputs | added if deeper else inputs

    def _embed_image(self, key: int) -> Tensor:
        if next(self.tower.parameters()).requires_grad:
            return self.projector(self._run_tower(key))
        if key not in self._features:
            with torch.no_grad():
                self._features.write(key, self._run_tower(key).cpu())
        return self.projector(self._features.read(key).to(self._model.device))

    def _run_tower(self, key: int) -> Tensor:
        """Returns the projector's input, caught by a hook, as each model picks its own layers and tokens."""
        given, pixels = list[Tensor](), BatchFeature(self._image_store.pixels(key)).to(self._model.device)
        if self.positions:
            found = self._model.get_image_features(**pixels)
            return torch.cat(
                [each[0] for each in (found.pooler_output, *(found.get("deepstack_features") or ()))], 1
            )
        with self.projector.register_forward_pre_hook(lambda module, inputs: given.extend(inputs)):
            self._model.get_image_features(**pixels)
        return given[0]


class _FeatureFile:
    """A frozen tower's features, in a temporary file: a few thousand images' would fill the memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets_and_shapes: dict[int, tuple[int, torch.Size]] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._offsets_and_shapes

    def write(self, key: int, features: Tensor) -> None:
        action = f"cache image features in {tempfile.gettempdir()} (TMPDIR moves them)"
        with explaining_storage_errors(action):
            start = self._file.seek(0, 2)
            self._file.write(features.contiguous().numpy().data)
        self._offsets_and_shapes[key] = start, features.shape

    def read(self, key: int) -> Tensor:
        start, shape = self._offsets_and_shapes[key]
        features = torch.empty(shape)
        self._file.seek(start)
        self._file.readinto(features.numpy().data)
        return features
