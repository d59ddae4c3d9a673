#!/bin/sh
# A fine-tune back to its vendor's FP8:  fine_tune_to_fp8.sh TUNED ORIGINAL_FP8 OUT
set -eu
ckptconv convert "$1" "$3" --like "$2"
ckptconv verify "$3" --against "$1"
