"""The values that a shell offers for an option."""


def formats() -> list[str]:
    from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS

    return [*FLOAT_FORMATS, *FORMATS]


def engines() -> list[str]:
    from ckptconv.model.kv_cache import ENGINES

    return list(ENGINES)


def gpus() -> list[str]:
    from ckptconv.verification.engine_table import GPUS

    return list(GPUS)
