"""The part of a vision-language model that turns images into embeddings. It stays on torch, in fp32."""

import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature

from posttrain.core.errors import explaining_storage_errors
from posttrain.model import ops
from posttrain.model.image_store import ImageStore, keys_and_places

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
