"""Which kind of device programs are written for."""

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
