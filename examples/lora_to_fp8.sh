#!/bin/sh
# A LoRA merged into the vendor's FP8, with no BF16 copy between:  lora_to_fp8.sh ORIGINAL_FP8 ADAPTER OUT
set -eu
ckptconv convert "$1" "$3" --adapter "$2" --like "$1"
ckptconv verify "$3" --against "$1" --adapter "$2"
