"""The flags that send a run to other machines."""

import dataclasses
from typing import Annotated

from typer import Option

from lab.remote.ssh import Access


@dataclasses.dataclass
class HostFlags:
    host: Annotated[
        list[str] | None,
        Option(metavar="USER@BOX", help="Run there, over ssh. Several share the cases."),
    ] = None
    host_setup: Annotated[
        str | None, Option(metavar="SCRIPT", help="A script there to source, such as set_env.sh.")
    ] = None
    host_python: Annotated[
        str | None,
        Option(metavar="PATH", help="The Python there that has pallas-fa, for the JAX backends."),
    ] = None
    host_dir: Annotated[
        str | None,
        Option(metavar="PATH", help=f"Where to keep inputs there. Default: ~/{Access.folder}."),
    ] = None
    ssh: Annotated[
        str, Option(metavar="COMMAND", envvar="OPLAB_SSH", help="Such as 'ssh -p 2222 -J gate'.")
    ] = Access.ssh

    @property
    def hosts(self) -> list[str]:
        if not self.host and (self.host_setup or self.host_python or self.host_dir):
            raise ValueError("--host-setup, --host-python and --host-dir need --host")
        return [name.strip() for listed in self.host or () for name in listed.split(",")]

    def access(self, runner_python: str | None) -> Access:
        return Access(
            self.ssh,
            self.host_setup,
            self.host_dir or Access.folder,
            runner_python or Access.runner_python,
            self.host_python or Access.lab_python,
        )
