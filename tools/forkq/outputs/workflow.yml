# Written by `forkq init --ci`. It installs forkq from vendor/forkq-*.whl, or from the requirement in the
# repository variable FORKQ_REQUIREMENT.
name: forkq

on:
  pull_request:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  queue:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      FORKQ_CACHE: /tmp/forkq-cache
      FORKQ_REQUIREMENT: ${{ vars.FORKQ_REQUIREMENT }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: /tmp/forkq-cache
          key: forkq-${{ hashFiles('series/*/*/pin.toml') }}
          restore-keys: forkq-
      - name: Install forkq
        run: pip install "${FORKQ_REQUIREMENT:-$(ls vendor/forkq-*.whl)}"
      - name: Check every series and profile
        run: forkq check
      - name: Review what changed
        if: github.event_name == 'pull_request' && !cancelled()
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: forkq review --against "$BASE" --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Try the latest upstream releases
        if: github.event_name != 'pull_request'
        run: |
          shopt -s nullglob
          status=0
          for folder in series/*/; do
            {
              echo '````'
              forkq refresh "$(basename "$folder")" --to latest --dry-run 2>&1 || status=$?
              echo '````'
            } >> "$GITHUB_STEP_SUMMARY"
          done
          cat "$GITHUB_STEP_SUMMARY"
          exit "$status"
