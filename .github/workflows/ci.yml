name: ci
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3 # for torch's CUDA build, which the emulator runs
      - run: .ci/run
        env:
          REPORTS: ${{ runner.temp }}/reports
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: ${{ runner.temp }}/reports
