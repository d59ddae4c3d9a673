"""Sizes past which input is refused at once. Each is well above what any release needs."""

HEADER_BYTES = 100_000_000  # safetensors' own limit
JSON_BYTES = 200_000_000  # an index or a description
CONFIG_BYTES = 50_000_000  # skip lists make some configs large
PICKLE_BYTES = 200_000_000  # a pickle without its tensors' data, or the metadata of a DCP folder
RECIPE_BYTES = 1_000_000
JSON_DEPTH = 64
TENSORS = 1_000_000
TENSOR_RANK = 16
NAME_LENGTH = 1024
BLOCK_SIDE = 1024  # of a block that we write
FOLDER_FILES = 100_000
TEXT_CHARACTERS = 50_000_000  # of sample text; the rest is not read
TOKENS = 1_000_000
