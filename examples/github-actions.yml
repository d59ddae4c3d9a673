# Save as .github/workflows/checkpoint.yml. It expects a checkout of ckptconv in vendor/ckptconv.
name: Checkpoint
on: [pull_request]

jobs:
  verify:
    runs-on: ubuntu-latest
    env:
      MODEL: hf://Qwen/Qwen3-32B-FP8
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install ./vendor/ckptconv
      # Findings appear as annotations. Without --headers-only, every weight is streamed and checked too.
      - run: ckptconv verify "$MODEL" --headers-only --engine vllm --tp 2 --gpu h100 --junit verify.xml
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verify
          path: verify.xml
