#!/usr/bin/env bash
# Installs the package in every supported way, each in a fresh environment outside the checkout.
#
#   scripts/check_install.sh            everything
#   scripts/check_install.sh routes     the main job from a wheel, an sdist and git
#   scripts/check_install.sh 2.10.0,0.18.0    the core tests of one wheel on a torch,torchao pair
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fresh_environment() {
  rm -rf venv
  python3 -m venv venv
  venv/bin/pip install --quiet "$@"
}

check_runtime() {
  venv/bin/python - <<'PYTHON'
import importlib.resources
import re
import time
from pathlib import Path

import torch
from torchao.quantization import quantize_

start = time.perf_counter()
import torchao_npu as tn

seconds = time.perf_counter() - start
quantize_(layer := torch.nn.Linear(1024, 1024), tn.NPUW4A4Config())
layer(torch.ones(64, 1024))
kernel = tn.summary(layer)[0].kernel
runtimes = set(re.findall(r"\S*/lib[gi]?omp[^/\s]*", Path("/proc/self/maps").read_text()))
print(f"torch {torch.__version__}: {kernel}, import {seconds:.2f} s, OpenMP {runtimes}")
assert re.fullmatch(r"cpu-\S+", kernel) and len(runtimes) == 1
assert importlib.resources.files(tn).joinpath("py.typed").is_file()
PYTHON
}

check_routes() {
  for source in dist/*.whl dist/*.tar.gz "git+file://$repo"; do
    echo "== $source"
    fresh_environment torch==2.13.0
    venv/bin/pip install --quiet "$source"
    check_runtime
    # Without the extra, a command says what to install.
    { venv/bin/torchao-npu generate any Hello 2>&1 || true; } | grep -F '[transformers]'
    venv/bin/pip install --quiet "torchao-npu[transformers]"
    venv/bin/torchao-npu generate HuggingFaceTB/SmolLM2-135M-Instruct "Hello" --max-new-tokens 8
  done
}

check_pair() {
  echo "== torch,torchao $1"
  fresh_environment "torch==${1%,*}" "torchao==${1#*,}" dist/*.whl pytest expecttest hypothesis
  check_runtime
  rm -rf tests && cp -r "$repo/tests" .
  PYTHONPATH=tests venv/bin/pytest --quiet --import-mode=importlib \
    tests/{layouts,transforms,tensor,nn/test_linear_quant.py,calibration/test_solver.py} \
    tests/kernels/cpu/test_*.py
}

fresh_environment build
venv/bin/python -m build --outdir dist "$repo" >build.log 2>&1 || { cat build.log; exit 1; }
[ $# -gt 0 ] || set -- routes 2.7.1,0.17.0 2.10.0,0.18.0 2.13.0,0.18.0
for step in "$@"; do
  if [ "$step" = routes ]; then check_routes; else check_pair "$step"; fi
done
