"""Keeps NumPy's matrix products on the thread that asks for them.

The reference has a thread for each head, and its products are small. BLAS's own threads spin while
they wait, which on a busy machine makes it several times slower.
"""

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    with _controller().limit(limits=1, user_api="blas"):
        yield
