"""The private JAX names that only tests need. The source's are in pallas_fa/_jax_compat.py."""

import importlib

# Pallas's interpreters only print a data race. Their records of it are private.
_INTERPRETERS = {
    "tpu": ("jax._src.pallas.mosaic.interpret.interpret_pallas_call", "RaceDetectionState"),
    "gpu": ("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks", "GPURaceDetectionState"),
}


def races_found(backend):
    """Whether the latest launch in this backend's interpreter had a data race."""
    interpreter = importlib.import_module(_INTERPRETERS[backend][0])
    return (interpreter.races if backend == "tpu" else interpreter.get_races()).races_found


def reset_interpreter(backend):
    interpreter = importlib.import_module(_INTERPRETERS[backend][0])
    getattr(interpreter, f"reset_{backend}_interpret_mode_state")()


def record_races(backend, monkeypatch):
    """A list that gains each later launch's record. The interpreter keeps only the latest."""
    module, record_type = _INTERPRETERS[backend]
    interpreter = importlib.import_module(module)
    records, make_record = [], getattr(interpreter, record_type)

    def keep_record(*arguments, **keywords):
        records.append(make_record(*arguments, **keywords))
        return records[-1]

    reset_interpreter(backend)
    monkeypatch.setattr(interpreter, record_type, keep_record)
    return records


def compiled_programs(jitted):
    return jitted._cache_size()
