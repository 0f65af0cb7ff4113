"""Cases: describe one, check it against the library's contract, and store it.

Every builder returns a `Recipe` that is already checked, or raises ValueError. No large tensor
exists until `Recipe.write` or `Recipe.inputs`.
"""

from lab.cases.attention_cases import attention, attention_of_shapes
from lab.cases.recipe import Recipe, check, from_tensors, keywords, locate
from lab.cases.router_cases import router
from lab.cases.values import ExampleUniform, Normal, Uniform

__all__ = [
    "ExampleUniform",
    "Normal",
    "Recipe",
    "Uniform",
    "attention",
    "attention_of_shapes",
    "check",
    "from_tensors",
    "keywords",
    "locate",
    "router",
]
