"""Cases: describe one, check it against the library's contract, and store it.

Every builder returns a `Recipe` that is already checked, or raises ValueError. No large tensor
exists until `Recipe.write` or `Recipe.inputs`.
"""

from lab.cases.recipe import Recipe, arguments_of, check, from_tensors, keywords, locate
from lab.cases.values import ExampleUniform, Normal, Uniform
from lab.ops.attention.cases import attention, attention_of_shapes
from lab.ops.router.cases import router

__all__ = [
    "ExampleUniform",
    "Normal",
    "Recipe",
    "Uniform",
    "arguments_of",
    "attention",
    "attention_of_shapes",
    "check",
    "from_tensors",
    "keywords",
    "locate",
    "router",
]
