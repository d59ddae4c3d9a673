"""A real model in a work folder, the texts that it is run on, and the commands that convert it."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from benchmarks.timing import ckptconv, timed
from ckptconv import convert, evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORTUNES, LICENCE = Path("/usr/share/games/fortunes"), Path("/usr/share/common-licenses/GFDL-1.3")
CALIBRATION_TOKENS = 8192
SCORED_TOKENS = 2048  # of each text
SMOOTHING_STEP = """    - type: flex_smooth_quant
      enable_subgraph_type: [norm-linear, ov]
      include: ["*"]
"""
MODELSLIM_RECIPE = """\
apiversion: modelslim_v1
spec:
  process:
{smoothing}    - type: linear_quant
      qconfig:
        act: {{scope: {scope}, dtype: int8, symmetric: {symmetric}, method: minmax}}
        weight: {{scope: per_channel, dtype: {dtype}, symmetric: true, method: {method}}}
      include: ["*"]
      exclude: ["lm_head"]
  save:
    - type: ascendv1_saver
      part_file_size: 4
  dataset: {dataset}
"""


def fortunes(name):
    return (FORTUNES / name).read_text().replace("\n%\n", "\n\n")


class Bench:
    def __init__(self, work, model=MODEL):
        self.work, self.source, self.output = work, work / "source", work / "output"
        self.text, self.calibration = work / "calibration.txt", work / "calibration.safetensors"
        self.environment = {}
        # A copy, because msmodelslim refuses the links of the Hugging Face cache.
        patterns = ["*.json", "*.txt", "model*.safetensors"]
        snapshot = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
        shutil.copytree(snapshot, self.source, copy_function=shutil.copyfile)

    def run(self, command):
        return timed(command, output=self.output, sources=[self.source], environment=self.environment)

    def convert(self, target, *options):
        return self.run(ckptconv("convert", self.source, self.output, "--to", target, "--device", "cpu", *options))

    def split_experts(self):
        """The peers take no stacked ones."""
        original = shutil.move(self.source, self.work / "original")
        convert(original, self.source, "bf16", experts="split")
        shutil.rmtree(original)

    def kl(self, output=None, tokens=SCORED_TOKENS):
        """On two texts that nothing was tuned or calibrated on."""
        literature = self.work / "literature.txt"
        literature.write_text(fortunes("literature"))
        texts = literature, LICENCE
        scores = [evaluate(output or self.output, self.source, text, max_tokens=tokens) for text in texts]
        return sum(score.kl for score in scores) / len(scores)

    def write_text(self):
        self.text.write_text(fortunes("science")[:16000] + topics["specialnames"][:20000])

    def calibrate(self):
        self.write_text()
        options = "--text", self.text, "--max-tokens", CALIBRATION_TOKENS, "--device", "cpu"
        return self.run(ckptconv("calibrate", self.source, self.calibration, *options))

    def modelslim(self, executable, texts, dtype="int8", method="minmax", smooth=False, **activations):
        dataset, recipe = self.work / "dataset.json", self.work / "recipe.yaml"
        dataset.write_text(json.dumps(texts))
        weights = {"dtype": dtype, "method": method, "smoothing": SMOOTHING_STEP if smooth else ""}
        recipe.write_text(MODELSLIM_RECIPE.format(dataset=json.dumps(str(dataset)), **weights, **activations))
        paths = "--model_path", self.source, "--save_path", self.output, "--config_path", recipe
        kind = "Qwen2.5-7B-Instruct" if smooth else "default"  # it smooths only named models; Llama has these modules
        return self.run([executable, "quant", "--device", "cpu", "--model_type", kind, *paths])
