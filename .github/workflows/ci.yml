name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  stage:
    name: ${{ matrix.stage }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stage: [tool, kernels, lint, check, release, engine]
        python: ["3.11"]
        include:
          - stage: tool
            python: "3.x" # the newest release
    env:
      UV_NO_CACHE: "1" # it would hold a second copy of the engines' dependencies
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade tests run an earlier commit
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          check-latest: true

      # A hosted runner guarantees 14 GB. The engines and their dependencies need more, and so can torch with CUDA
      # beside the real releases.
      - name: Remove unused toolchains
        if: matrix.stage == 'engine' || matrix.stage == 'release'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup \
            /opt/hostedtoolcache/CodeQL
          df -h .

      # A repository has 10 GB of caches, so the stages that install torch share one, and the engines' own
      # dependencies are downloaded each time.
      - name: Cache Python packages
        uses: actions/cache@v4
        with:
          path: ~/.cache/pip
          key: pip-${{ matrix.python }}-${{ contains('tool check', matrix.stage) && matrix.stage || 'dev' }}-${{ hashFiles('pyproject.toml') }}
      - name: Cache upstream releases and models
        if: contains('check release engine', matrix.stage)
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/forkq/*/*.whl
            ~/.cache/forkq/*/*.tar.gz
            ~/.cache/huggingface/hub
          key: upstream-${{ matrix.stage }}-${{ hashFiles('series/*/*/pin.toml') }}

      - run: .ci/run ${{ matrix.stage }}
