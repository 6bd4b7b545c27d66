# The suite on hosted runners, on the emulated GPU, over several ROCm releases.
# Copy to .github/workflows/, and set the repository variable HSA_STRESS_GIT to hsa-stress's git URL.
name: hsa-stress (emulated)
on: [push, pull_request]
permissions:
  contents: read

jobs:
  emulated:
    runs-on: ubuntu-latest
    # Debian's releases are fetched through this image's own apt sources.
    container: rust:1.95-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runtime: ["6.3.3", "6.4.3", "7.2.4"]
    env:
      HSA_STRESS_GIT: ${{ vars.HSA_STRESS_GIT }}
      HSA_STRESS_RUNTIME: ${{ matrix.runtime }}
    steps:
      - uses: actions/checkout@v4
      # Only for the releases that come from conda-forge, such as 6.3.3.
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo install --locked --git "$HSA_STRESS_GIT" hsa-stress
      # Name a folder after `run` to test your own scenarios in place of the built-in suite.
      - run: hsa-stress run --device emulated --out results
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.runtime }}
          path: results
