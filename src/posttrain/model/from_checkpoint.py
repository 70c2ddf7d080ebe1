"""Turns a run's checkpoint into a temporary model folder, so that it is read as any other model is.

A checkpoint holds only the tensors that were trained. All the rest comes from the run's `model/`, or from the
model that the run began with if it has not saved one yet.
"""

import hashlib
import json
import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

import torch

from posttrain import kernels
from posttrain.core import objects, progress
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.model.calibration import Calibration
from posttrain.model.lora import Lora
from posttrain.model.saving import adopt_sampling, save_folder
from posttrain.model.snapshot import Snapshot
from posttrain.model.source import ModelSource
from posttrain.model.verify import load_network
from posttrain.quant import SCHEMES, UNPACKED
from posttrain.runs import Checkpoint, run_of
from posttrain.runs.folder import saved_model
from posttrain.runs.output import Manifest


class CheckpointSnapshot(Snapshot):
    def __init__(self, path: Path, trusted: bool) -> None:
        checkpoint = Checkpoint.verified(path)
        if not (run := run_of(path)):
            raise UserError(
                f"{path} is not in the checkpoints/ of a run folder, and holds only part of a model. "
                "Put it back there."
            )
        folder, manifest = run
        settings, scratch = manifest.settings, Path(tempfile.mkdtemp(prefix="posttrain-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        lora = Lora.of(settings)
        self.base = self.location = str(scratch)
        self.has_weights = lora is None
        began_with = {
            name: each for name, each in manifest.fingerprints.items() if name.startswith("--model")
        }
        identity = json.dumps([path.name, began_with], sort_keys=True)  # The name holds the file's checksum.
        self.digest = hashlib.sha256(identity.encode()).hexdigest()[:16]

        with progress.task(f"Reading {path}"), kernels.on("cpu"):
            source = _source_of_the_rest(folder, manifest, checkpoint, trusted)
            network, tokenizer = load_network(source, UNPACKED, lora), source.tokenizer
            parameters = {f"weights/{name}": each for name, each in network.parameters().items()}
            shapes = {name: each for name, each in checkpoint.shapes().items() if name.startswith("weights/")}
            for name, shape in shapes.items():
                if name not in parameters or parameters[name].shape != shape:
                    raise UserError(f"{path} does not fit {source.name}: they differ in {name}.")
            with torch.no_grad():
                for name, values in zip(shapes, checkpoint.read(shapes), strict=True):
                    parameters[name].copy_(values)
            if "stop_ids" in checkpoint.state:
                tokenizer.hf.chat_template = checkpoint.state["chat_template"]
                tokenizer = replace(tokenizer, stop_ids=frozenset(checkpoint.state["stop_ids"]))
            adopt_sampling(network.model, settings)
            is_four_bit = SCHEMES[settings["quant"]].weight_bits == 4
            with explaining_storage_errors(f"write {path} to a temporary folder, which TMPDIR sets"):
                calibration = Calibration.read(folder) or source.calibration
                save_folder(
                    network.model, tokenizer, scratch, network.adapters, calibration if is_four_bit else None
                )


def _source_of_the_rest(run: Path, manifest: Manifest, checkpoint: Checkpoint, trusted: bool) -> ModelSource:
    settings = manifest.settings
    split_images = bool(settings.get("split_images"))
    if saved := saved_model(run):
        return ModelSource(saved, split_images=split_images, trust_remote_code=trusted, warn_if_stale=False)
    advice = "Run its command again, and let it end or interrupt it, so that it saves one."
    # A checkpoint of version 0.1.0 does not say which chat template and end tokens the run trained.
    is_built = settings.get("vision_tower") or objects.is_object(settings["model"])
    if is_built or "stop_ids" not in checkpoint.state:
        raise UserError(f"{checkpoint.path} needs the model/ of {run}, which has none. {advice}")
    source = ModelSource(settings["model"], split_images=split_images, trust_remote_code=trusted)
    if not source.fingerprints().items() <= manifest.fingerprints.items():
        raise UserError(
            f"{checkpoint.path} needs the model/ of {run}, or else {source.name} as it was when that run "
            "began. The first is missing, and the second has changed. Restore it."
        )
    return source
