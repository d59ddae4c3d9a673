"""`python -m loaders.derive_cache_scales`: write what each server's loader does with our KV-cache scales.

Each architecture that the engine data has traced is converted to each dialect, with peaks that are made up.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import save_file

from ckptconv import CkptconvError
from ckptconv.checkpoint.cache_scales import attention_layers, fp8_scales, read_scale
from ckptconv.checkpoint.fingerprint import fingerprint
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.conversion import convert
from ckptconv.engines.architectures import DATA
from ckptconv.engines.cache_scales import FATES, Fate
from ckptconv.formats.calibration_file import CALIBRATION, metadata_for
from ckptconv.model.groups import decoder_layer
from loaders import tiny_models
from loaders.judge import Judge

ENGINES = ("vllm", "sglang")
FORMATS = {"compressed-tensors": "fp8-channel", "fp8": "fp8-block", "modelopt": "nvfp4a16", "w4afp8": "w4afp8"}


def with_made_up_scales(source, out, dialect, **options):
    """Each layer's differ. Returns them as the gauge `cache_scales` does, less any that are 1."""
    model, calibration = open_checkpoint(source), Path(f"{out}.safetensors")
    peaks = {name: [7.0 + at, 20.0 + at] for at, name in enumerate(attention_layers(model))}
    cache = {name: {"plain": own, "smoothed": own} for name, own in peaks.items()}
    content = {"fingerprint": fingerprint(model), "factors": {}, "cache": cache}
    save_file({}, calibration, metadata_for(CALIBRATION, content))
    convert(source, out, FORMATS[dialect], dialect=dialect, calibration=calibration, kv_dtype="fp8", **options)
    stored = fp8_scales(open_checkpoint(out)).items()
    scales = {name: [float(read_scale(own[side], "")[0]) for side in "kv"] for name, own in stored}
    rounded = {name: pytest.approx(own, rel=2**-8) for name, own in scales.items() if own != [1, 1]}  # as to BF16
    return {str(decoder_layer(f"{name}.").number): own for name, own in rounded.items()}


def fate_of(judge, source, dialect, scratch):
    """None if the model does not convert, or does not load even without the scales."""
    out, plain = scratch / "scaled", scratch / "plain"
    try:
        wanted = with_made_up_scales(source, out, dialect, engine=judge.engine)
        answer = judge.measure(out, "cache_scales")
        if answer["outcome"] == "loads":
            return Fate.LOADED if answer["layers"] == wanted else Fate.IGNORED
        convert(source, plain, FORMATS[dialect], dialect=dialect, engine=judge.engine)
        return Fate.FATAL if judge.measure(plain, "cache_scales")["outcome"] == "loads" else None
    except CkptconvError:
        return None


def fates_in(judge, source):
    found = {}
    for dialect in FORMATS:
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            patch.setattr("ckptconv.engines.cache_scales._fates", dict)  # or convert would refuse what failed last time
            if fate := fate_of(judge, source, dialect, Path(scratch)):
                found[dialect] = fate
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="ARCHITECTURE")
    parser.add_argument("--work", type=Path, default=Path("build/engines"), help="for tiny models")
    arguments = parser.parse_args()
    fates = json.loads(FATES.read_text()) if arguments.only else {}
    for engine in ENGINES:
        rows = map(json.loads, (DATA / f"{engine}.jsonl").read_text().splitlines())
        traced = [row["architecture"] for row in rows if "modules" in row]
        with Judge(engine, "h100") as judge:
            for name in (name for name in traced if name in (arguments.only or traced)):
                if source := tiny_models.cached(name, "aligned", arguments.work):
                    fates.setdefault(engine, {})[name] = fates_in(judge, source)
                    print(engine, name, json.dumps(fates[engine][name]), flush=True)
    write(fates)


def write(fates):
    """One line for each architecture."""
    lines = {
        engine: ",\n".join(f'"{name}": {json.dumps(own)}' for name, own in sorted(found.items()) if own)
        for engine, found in fates.items()
    }
    FATES.write_text("{\n" + ",\n".join(f'"{engine}": {{\n{text}\n}}' for engine, text in lines.items()) + "\n}\n")


if __name__ == "__main__":
    main()
