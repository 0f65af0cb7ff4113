"""What `oplab cycles` can be pointed at: one of our ops by name, or FILE.py:FUNCTION."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax

import pallas_fa
from lab.cycles import roofline
from lab.cycles.programs import BadProgram, Shape, parse_shape
from npu_runner.core import loading
from npu_runner.worker import Unavailable

# Our op -> its function in pallas_fa, and its default arguments and keywords.
OPS: dict[str, tuple[str, list[str], dict[str, object]]] = {
    "top_k": ("top_k", ["f32[8,128]"], {"k": 8}),
    "route": ("route", ["f32[128,256]", "f32[256]"], {"k": 8}),
    "attention": ("flash_attention", ["bf16[1,1024,8,128]"] * 3, {}),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A function that is only imported when it is called, in the compiler's process."""

    name: str
    path: Path | None  # None for our own ops
    function: str
    arguments: list[str]
    keywords: dict[str, object]
    named: tuple[str, ...] = ()  # the last arguments are passed under these names

    def __call__(self, *arrays: object) -> object:
        positional, keywords = self._bind(arrays)
        if self.path:
            function = _load(self.path, self.function)
        else:
            function = getattr(pallas_fa, self.function)
            if self.function == "route" and len(positional) == 1:
                keywords.setdefault("bias", None)
        self._check_call(function, positional, keywords)
        try:
            return function(*positional, **keywords)
        except ValueError as error:
            if self.path:
                raise
            raise BadProgram(f"{self.name}: {error}") from None

    def work(self, shapes: Sequence[Shape]) -> roofline.Work | None:
        """For an op whose program does not show it."""
        if self.path or self.function != "flash_attention":
            return None
        arrays = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) if x.values is None else x.values for x in shapes
        ]
        return roofline.of_attention(*self._bind(arrays))

    def _bind(self, arrays: Sequence[object]) -> tuple[list[object], dict[str, object]]:
        split = len(arrays) - len(self.named)
        named = dict(zip(self.named, arrays[split:], strict=True))
        return list(arrays[:split]), self.keywords | named

    def _check_call(self, function: Callable[..., object], arrays: list, keywords: dict) -> None:
        try:
            inspect.signature(function).bind(*arrays, **keywords)
        except TypeError as error:
            raise BadProgram(
                f"{self.name} cannot be called with {len(arrays)} array(s): {error}; give each "
                "array as --arg 'f32[8,128]' and each constant as --set NAME=VALUE"
            ) from None
        except ValueError:  # it has no signature to check
            pass


def resolve(text: str, arguments: Sequence[str], keywords: Mapping[str, object]) -> Target:
    """`arguments` are array types, each after `NAME=` if it is to be passed by name."""
    pairs = [each.rpartition("=")[::2] for each in arguments]
    named = {name.strip(): shape for name, shape in pairs if name}
    positional = [shape for name, shape in pairs if not name]
    for _, shape in pairs:
        parse_shape(shape)
    if text in OPS:
        function, defaults, settings = OPS[text]
        shapes = [*(positional or defaults), *named.values()]
        settings = {"backend": "tpu", **settings, **keywords}
        return Target(text, None, function, shapes, settings, tuple(named))
    file, _, function = text.rpartition(":")
    if not file or not function:
        raise BadProgram(f"{text!r} is neither FILE.py:FUNCTION nor one of {', '.join(OPS)}")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise BadProgram(f"{file}: no such file")
    shapes = [*positional, *named.values()]
    return Target(text, path, function, shapes, dict(keywords), tuple(named))


def _load(path: Path, name: str) -> Callable[..., object]:
    try:
        with jax.core.eval_context():  # its constants are values, not part of the program
            return loading.from_file(path, name, "jax")
    except Unavailable as error:
        raise BadProgram(str(error)) from None
