"""Calibrates 4-bit rounding: chooses scales and levels that keep each matrix's outputs on some text.

Rounding a row of weights w to q costs (w - q) H (w - q)', where H sums x x' over the matrix's inputs x. As in
GPTQ (Frantar et al., 2022), weights are rounded one input at a time, and those still to come make up for each
error. Each group of 32 is rounded under several scales at once, and keeps the one that cost least.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from posttrain.core import progress
from posttrain.data import Example
from posttrain.kernels import GROUP, OFFSET_STEPS, Rounding, memory
from posttrain.kernels.reference import weight_levels
from posttrain.model.batch import PackedBatch, split_by_budget
from posttrain.model.calibration import Calibration
from posttrain.model.network import Network
from posttrain.model.source import ModelSource
from posttrain.quant import Matrix

PEAK_LEVELS = (*(-6.65 - 0.2 * step for step in range(14)), 6.7, 7.1)
"""The levels to which a group's largest weight may be scaled. Plain rounding takes -8.

None is a round number, as 16-bit weights would then lie exactly on the boundaries between levels.
"""
SHRINKAGE = 0.3
"""H's diagonal is raised by this times its inputs over its tokens, or feedback would fit the text's noise."""
LARGEST_INPUT = 5
"""A token's input is scaled down to at most this times the median length.

In a few matrices, a text's first token has inputs thousands of times the others'. Left alone it would be all
of H, and feedback would spoil every other token to suit it.
"""
_STRIP = 512


@torch.no_grad()
def calibrate(source: ModelSource, examples: Sequence[Example], merge_adapter: bool = True) -> Calibration:
    """Goes layer by layer, so that only one layer's H, fp32 weights and offsets are held at a time."""
    model = source.load(as_saved=True, merge_adapter=merge_adapter)
    network = Network(model, frozen=True, image_store=source.tokenizer.image_store, narrow_embedding=True)
    sums: dict[tuple[Matrix, int], Tensor] = {}
    tokens: dict[tuple[Matrix, int], int] = {}

    def observe(matrix: Matrix, expert: int, input: Tensor) -> None:
        if (matrix, expert) not in sums:
            sums[matrix, expert], tokens[matrix, expert] = input.new_zeros(matrix.inputs, matrix.inputs), 0
        tokens[matrix, expert] += len(input)
        lengths = input.norm(dim=1, keepdim=True)
        input = input * (LARGEST_INPUT * lengths.median() / lengths).nan_to_num_(1).clamp_(max=1)
        for at in range(0, matrix.inputs, _STRIP):  # H is symmetric, so only its upper half is summed.
            sums[matrix, expert][at : at + _STRIP, at:].addmm_(input[:, at : at + _STRIP].T, input[:, at:])

    body = [each for each in network.matrices if each.role == "body"]
    for matrix in body:
        matrix.observer = partial(observe, matrix)
    name_of, roundings = {weight: name for name, weight in network.weights.items()}, dict[str, Rounding]()
    budget = network.backend.sizes.micro_batch_tokens
    batches = [PackedBatch(examples[span]) for span in split_by_budget(examples, budget)]
    with progress.task("Calibrating", total=len(body)) as task:
        for _ in network.layer_by_layer(batches):
            layer = {}
            for matrix in dict.fromkeys(matrix for matrix, _ in sums):
                parts = [
                    rounding_for(
                        torch.cat([weight.values(expert) for weight in matrix.weights]),
                        sums.pop((matrix, expert), None),
                        tokens.get((matrix, expert), 0),
                    )
                    for expert in range(matrix.experts)
                ]
                scales, offsets = (
                    torch.stack(each).split(matrix.widths, 1) for each in zip(*parts, strict=True)
                )
                for weight, *own in zip(matrix.weights, scales, offsets, strict=True):
                    layer[name_of[weight]] = Rounding(
                        *(each.cpu().clone(memory_format=torch.contiguous_format) for each in own)
                    )
                    memory.page_out(weight.parameter)
                task.advance()
            roundings |= Calibration(layer).on_disk().roundings
    return Calibration(roundings)


def rounding_for(weights: Tensor, hessian: Tensor | None, tokens: int) -> Rounding:
    """Takes [outputs, inputs], and the upper half of H, which is None for an expert that no token chose."""
    padding = -weights.shape[1] % GROUP
    weights = pad(weights, (0, padding))
    if hessian is None:
        hessian = torch.eye(weights.shape[1], device=weights.device)
    else:
        hessian = pad(hessian.triu_().add_(hessian.triu(1).T), (0, padding, 0, padding))
        diagonal = hessian.diagonal()
        diagonal.mul_(1.002 + SHRINKAGE * len(hessian) / tokens).add_(0.01 * diagonal.median() + 1e-20)

    # The inputs that matter most go first, while most others can make up for them. Groups stay whole.
    by_group = hessian.diagonal().clone().view(-1, GROUP)
    groups = by_group.sum(1).argsort(descending=True, stable=True)
    order = (
        GROUP * groups[:, None] + by_group[groups].argsort(dim=1, descending=True, stable=True)
    ).flatten()
    backwards = order.flip(0)
    # One name is bound to each in turn, as H can take a gigabyte.
    hessian = hessian[backwards[:, None], backwards]
    hessian = torch.linalg.cholesky(hessian)
    hessian = hessian.flip(0, 1)
    scales, places = _round_in_order(weights.T[order], hessian)
    del hessian

    scales = scales[groups.argsort()].T[:, :, None].contiguous()
    places = places[order.argsort()].T.unflatten(1, (-1, GROUP))
    strips = zip(weights.split(_STRIP), scales.split(_STRIP), places.split(_STRIP), strict=True)
    return Rounding(scales, torch.cat([_reaching(*each).offsets for each in strips]))


def _round_in_order(weights: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [inputs, outputs], and the upper triangular R for which R R' is H, which it overwrites.

    Returns fp16 scales [groups, outputs], and each weight's place among the levels before it was rounded.
    Input j aims at w[j] plus the sum of (w[i] - q[i]) R[i, j] / R[j, j] over the inputs i before it, and its
    error then costs R[j, j] squared.
    """
    diagonal = factor.diagonal().clone()
    feedback, costs = factor.div_(diagonal).T, diagonal.square()
    errors, places, scales = torch.empty_like(weights), torch.empty_like(weights), []
    peak_levels = weights.new_tensor(PEAK_LEVELS)[:, None]
    aims, levels = weights.new_empty(2, GROUP, len(peak_levels), weights.shape[1])
    for start in range(0, len(weights), GROUP):
        group = slice(start, start + GROUP)
        wanted = torch.addmm(weights[group], feedback[group, :start], errors[:start])
        peaks = wanted.gather(0, wanted.abs().argmax(0, keepdim=True))
        tried = (peaks / peak_levels).clamp(-65504, 65504).half().float()  # [scales, outputs]
        inverse, within = torch.where(tried == 0, 0, 1 / tried), feedback[group, group].tril(-1)
        torch.mul(torch.addmm(wanted, within, weights[group])[:, None], inverse, out=aims)
        for j in range(GROUP):
            aims[j].view(-1).addmv_(levels[:j].flatten(1).T, within[j, :j], alpha=-1)
            torch.round(aims[j], out=levels[j]).clamp_(-8, 7)
        cost = (costs[group] @ (aims - levels).square_().flatten(1)).view_as(tried) * tried.square()
        best = cost.argmin(0, keepdim=True)
        scales.append(tried.gather(0, best))
        places[group] = aims.gather(1, best.expand(GROUP, 1, -1))[:, 0].clamp_(-8.45, 7.45)
        errors[group] = weights[group] - places[group].round() * scales[-1]
    return torch.cat(scales).half(), places


def _reaching(weights: Tensor, scales: Tensor, places: Tensor) -> Rounding:
    """Returns the offsets that take the weights to their places, and so round them to the chosen levels.

    A weight then changes level after as small an update as its place is near to a boundary. An RL run moves a
    weight by less than one step of an offset, so the rounded model follows its masters at full speed only if
    the step beside each boundary holds its full share of weights. A row's weights are therefore dealt
    evenly to the steps of their levels, in the order of their places.
    """
    levels = places.round()
    ranks = (places - levels).flatten(1).argsort(dim=1, stable=True).argsort(dim=1).view_as(places)
    steps = (levels - 0.5) * OFFSET_STEPS + ranks * OFFSET_STEPS // places[0].numel()
    unmoved = weights.view_as(places) * torch.where(scales == 0, 0, 1 / scales.float())
    offsets = (steps - (unmoved * OFFSET_STEPS).floor()).clamp_(-126, 126)
    reached, _ = weight_levels(weights, 4, Rounding(scales, offsets.to(torch.int8)))
    return Rounding(scales, (offsets + (levels - reached).sign()).to(torch.int8))
