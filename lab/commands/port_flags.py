"""The flags that say how a port of a model is run."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Option

from lab.intake.text import read_text
from lab.remote import ports
from npu_runner.store import Json, check_name

_OUR_OWN = ("name", "names", "framework")  # the others go to the port's process as they are


@dataclasses.dataclass
class PortFlags:
    name: Annotated[str, Option(help="The port's name as a backend.")] = "port"
    names: Annotated[
        Path | None, Option(metavar="FILE", help="JSON that maps renamed or fused modules.")
    ] = None
    precision: Annotated[
        str | None, Option(help="The dtype that it may round to. Default: that of its results.")
    ] = None
    dtype: Annotated[str | None, Option(help="What a PyTorch port runs in.")] = None
    device: Annotated[str | None, Option(help="Where it runs: cpu, cuda:1, npu.")] = None
    device_map: Annotated[str | None, Option(help="For a checkpoint, such as auto.")] = None
    attention: Annotated[str | None, Option(help="For a checkpoint: eager or sdpa.")] = None
    framework: Annotated[
        str | None, Option(help="jax or torch. Default: what the function's file imports.")
    ] = None

    def describe(self, port: str, timeout_s: float, is_sent: bool) -> dict[str, Json]:
        described = ports.describe(port, self.framework, is_sent)
        given = {key: x for key, x in vars(self).items() if x and key not in _OUR_OWN}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]
        if described["in_lab"] and given.keys() - {"precision"}:
            raise ValueError(
                f"{flags[-1]} is for a PyTorch port; a JAX function chooses for itself"
            )
        try:
            names = None if self.names is None else json.loads(read_text(self.names))
        except json.JSONDecodeError as error:
            raise ValueError(f"--names {self.names} is not JSON: {error}") from None
        name = check_name(self.name, "backend")
        return described | {"name": name, "flags": flags, "names": names, "timeout_s": timeout_s}
