"""Tensor annotations in jaxtyping's notation, such as `Float[Tensor, "batch time"]`.

They are for the reader and for type checkers, so the core needs no package for them.
"""

from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int

__all__ = ["Bool", "Float", "Int"]
