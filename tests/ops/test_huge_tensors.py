"""Offsets past 2^31 elements. The last batch row, run alone, must give the same result."""

import pytest
import torch

from tests.ops.cases import assert_all_close, convert, filter_case, kalman_case, linear_case

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 75 * 2**30,
    reason="needs a GPU with 80 GB",
)


def last_row(run, tensors, name, rows, dtype, backward):
    series = [key for key in tensors if key in ("a", "b", "x", "dx")]
    tensors = convert(tensors, torch.float32, "cuda")
    for key in series:
        row = tensors[key].to(dtype)
        tensors[key] = row.new_zeros(rows, *row.shape[1:])
        tensors[key][-1:] = row
    result = run("triton", **tensors | {name: tensors[name].requires_grad_(backward)})[0]
    found = {"result": result[-1].detach().float().clone()}
    if backward:
        found["gradient"] = torch.autograd.grad(result, tensors[name], result)[0][-1].float()
    return found


@pytest.mark.parametrize(
    ("case", "name", "dtype", "backward"),
    [
        (linear_case(1, 512, 256, h0=False), "b", torch.bfloat16, True),
        (kalman_case(1, 512, 256), "x", torch.bfloat16, True),
        # Its gradients, in float32, would not fit beside its results.
        (filter_case(1, 512), "x", torch.float32, False),
    ],
    ids=["linear", "kalman", "filter"],
)
def test_more_than_two_billion_elements(case, name, dtype, backward):
    torch.cuda.empty_cache()
    rows = 2**31 // case[1][name].numel() + 2
    alone = last_row(*case, name, 1, dtype, backward)
    assert_all_close(last_row(*case, name, rows, dtype, backward), alone, 1e-3)
