"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option


# What a shell offers for an option. The tables are imported only then, to keep start-up fast.
def format_names() -> list[str]:
    from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS

    return [*FLOAT_FORMATS, *FORMATS]


def engine_names() -> list[str]:
    from ckptconv.engines.catalog import ENGINES

    return list(ENGINES)


def card_names() -> list[str]:
    from ckptconv.engines.cards import CARDS

    return list(CARDS)


Source = Annotated[
    str, Argument(metavar="SRC", help="A folder, a .safetensors file, hf://org/name, or s3://bucket/folder.")
]
Destination = Annotated[str, Argument(metavar="DST", help="The folder to write, or s3://bucket/folder.")]
Checked = Annotated[
    str, Argument(metavar="CKPT", help="A folder, a .safetensors file, hf://org/name, or s3://bucket/folder.")
]
Adapter = Annotated[str | None, Option(metavar="DIR", help="A LoRA adapter to merge into the source first.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Where the math runs.")]
Threads = Annotated[int | None, Option(metavar="N", help="Worker threads.  [default: by the cores and the work]")]
MaxShardSize = Annotated[str, Option(metavar="SIZE", help="The largest shard to write.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the plan and the disk space that it needs; write nothing.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the checkpoint in DST, and leave its other files.")]
Partial = Annotated[bool, Option("--partial", help="Convert SRC even if shards, layers or files of it are missing.")]
WorkDir = Annotated[str | None, Option(metavar="DIR", help="Where shards wait for upload.  [default: in ~/.cache]")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one here.")]
ExpertGrid = Annotated[
    str | None,
    Option(
        metavar="per-half|continuous",
        help="Whether stacked experts' scale blocks restart at the up half of gate_up. Rarely needed.",
    ),
]
Engine = Annotated[
    str | None,
    Option(metavar="NAME", help="vllm, sglang, tokenspeed, vllm-ascend or transformers.", autocompletion=engine_names),
]
Gpu = Annotated[
    str | None,
    Option(metavar="NAME", help="A card (h100, mi355x, 910b) or an architecture (sm_90).", autocompletion=card_names),
]
Tp = Annotated[int | None, Option(metavar="N", help="The number of cards (tensor-parallel ranks).")]
Ep = Annotated[int | None, Option(metavar="N", help="The number of expert-parallel groups among those ranks.")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="The memory of one card, if it is not the usual.")]
KvDtype = Annotated[str, Option(metavar="bf16|fp8", help="The KV cache's type.")]
Text = Annotated[str, Option(metavar="FILE", help="Sample text: plain, or JSON Lines with `text` or `messages`.")]
MaxTokens = Annotated[int, Option(metavar="N", help="Use at most this many tokens of the text.")]
