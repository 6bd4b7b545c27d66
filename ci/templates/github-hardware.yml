# The suite on your own runner, which has ROCm, an AMD GPU and hsa-stress on its PATH.
# Copy to .github/workflows/. It leaves out pull requests, which would run strangers' code there.
name: hsa-stress (hardware)
on:
  workflow_dispatch:
  schedule:
    - cron: "17 2 * * *"
permissions:
  contents: read

jobs:
  hardware:
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 60
    env:
      HSA_STRESS_DEVICE: hardware
    steps:
      - run: hsa-stress info
      # Add --runtime pip:VERSION, and set PIP_INDEX_URL, to test one of AMD's nightlies.
      # Add --disruptive if nothing else uses this machine's GPUs.
      - run: hsa-stress run --expect-gpus 1 --require-checks leak --out results
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-hardware
          path: results
