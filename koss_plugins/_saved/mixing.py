"""The variable correlation `S`: which variables act together at each step. Its rows sum to 1."""

import math

from torch import Tensor, nn

from koss_plugins._shapes import Float


class ExactMixing(nn.Module):
    """`S = softmax(X Ws X^T / sqrt(d))`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.Ws = nn.Linear(size, size, bias=False)

    def forward(
        self, X: Float[Tensor, "*batch variables size"], values: Float[Tensor, "*batch variables k"]
    ) -> Float[Tensor, "*batch variables k"]:
        return (self.Ws(X) @ X.mT / math.sqrt(X.shape[-1])).softmax(-1) @ values


class LowRankMixing(nn.Module):
    """`S = reads @ writes`, never formed: variables write to `rank` pools, and read from them."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.read = nn.Linear(size, rank)
        self.write = nn.Linear(size, rank, bias=False)  # a softmax over variables would cancel it

    def forward(
        self, X: Float[Tensor, "*batch variables size"], values: Float[Tensor, "*batch variables k"]
    ) -> Float[Tensor, "*batch variables k"]:
        reads, writes = self.read(X).softmax(-1), self.write(X).mT.softmax(-1)
        return reads @ (writes @ values)
