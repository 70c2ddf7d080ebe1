"""What every Triton kernel uses."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.core.errors import UserError

INTERPRETED = bool(triton.knobs.runtime.interpret)
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # NumPy, on which the interpreter runs, has no bf16

kernel = triton.jit(do_not_specialize=["rows", "span", "drawing", "seed"])


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Multiply-adds are fused only where a kernel says so."""
    try:
        if all(grid):
            function[grid](*arguments, **constants, enable_fp_fusion=False)
    except triton.OutOfResources as error:
        raise UserError(
            f"This card has too little {error.name} for this model in fp32. Use a low-bit --quant with the "
            "default --backward, or --device cpu."
        ) from None


def aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def by_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """A matrix and its row stride, for a kernel that reduces nothing. A slice of columns is not copied."""
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    return tensor.detach(), tensor.stride(0)


def power_of_two(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. For fp32, three TF32 products keep nearly all its bits."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:  # noqa: RET505  (Triton compiles what follows a `return` too)
        return tl.dot(left, right, total)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def patch(rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's rows and columns of a matrix, and which of their cells exist."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, column, (row < rows) & (column < WIDTH)


def launch_patches(function: Any, rows: int, width: int, *arguments: Any, **constants: Any) -> None:
    """For a kernel that starts with `patch`."""
    columns = min(512, power_of_two(width))
    shape = {"WIDTH": width, "ROWS": 1024 // columns, "COLUMNS": columns}
    launch(
        function, (-(-rows // shape["ROWS"]), -(-width // columns)), *arguments, rows, **shape, **constants
    )
