#!/usr/bin/env bash
# Everything that needs a GPU, on a machine that has torch but no network.
#
#   tools/gpu.sh pack DIR [PIP OPTION...]
#       With a network, this package and MMDET_CL_DATA: write parts of under
#       60 MB. first.tar suffices for `tests` and `benchmark` on a machine with
#       the usual scientific libraries, and rest.tar.* hold all else. Pass
#       --python-version and the like if the other machine differs.
#   tools/gpu.sh run DIR [install] [tests] [benchmark] [accuracy]
#       Offline, with the parts in DIR. All stages by default. `accuracy`
#       continues where it stopped. Results go to DIR/results.
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^(pack|run)$ ]]; then
  sed -n '2,11s/^# \?//p' "$0" >&2
  exit 2
fi
python=${PYTHON:-python3}
command=$1
mkdir -p "$2"
dir=$(cd "$2" && pwd)
shift 2
if [[ $command == pack ]]; then
  data=$(cd "${MMDET_CL_DATA:?must name the directory of real data}" && pwd)
fi
cd "$(dirname "$0")/.."

pack() {
  staging=$(mktemp -d)
  trap 'rm -rf "$staging"' EXIT
  cp -RL "$data/voc07-small" "$staging"
  "$python" - "$staging" <<'PYTHON'
import re
import sys
from importlib.metadata import requires
from pathlib import Path

import torch

from mmdet_cl.checkpoints.pretrained import load_from_hub

directory = Path(sys.argv[1])
# The other machine has its own torch, and an older Python may lack the latest
# releases, so only the bounds that MMDetection needs are kept.
skipped = ('torch', 'mypy', 'ruff', 'import-linter')
requirements = [
    line if line.startswith(('mm', 'setuptools')) else re.split('[<>=]', line)[0]
    for line in (x.split(';')[0] for x in requires('mmdet-cl'))
    if not line.startswith(skipped)
]
(directory / 'requirements.txt').write_text('\n'.join(requirements))
weights = load_from_hub('hf-hub:timm/resnet50.tv_in1k')
kept = {k: x for k, x in weights.items() if not k.startswith('fc.')}
torch.save(kept, directory / 'resnet50.pth')
PYTHON
  "$python" -m pip download --quiet --only-binary=:all: --dest "$staging/wheels" \
    --requirement "$staging/requirements.txt" "$@"
  cd "$staging"
  # MMDetection, and what it needs that an image with torch seldom has.
  local first=(requirements.txt) name
  for name in mm addict platformdirs pycocotools setuptools shapely termcolor \
    terminaltables yapf; do
    first+=(wheels/"$name"*)
  done
  tar --create --remove-files --file "$dir/first.tar" "${first[@]}"
  rm -f "$dir"/rest.tar.*
  tar --create . | split --bytes 59MB - "$dir/rest.tar."
}

unpack() {
  tar --extract --file "$dir/first.tar" --directory "$dir"
  if [[ -f $dir/rest.tar.aa ]]; then
    cat "$dir"/rest.tar.* | tar --extract --directory "$dir"
  fi
}

install() {
  local pip=("$python" -m pip install --quiet --no-index)
  local skipped='^$' wheels
  if "$python" -c 'import mmcv' 2>/dev/null; then
    skipped=mmcv # mmcv-lite would overwrite a compiled one
  fi
  if [[ -f $dir/rest.tar.aa ]]; then
    "${pip[@]}" --find-links "$dir/wheels" \
      --requirement <(grep -v "$skipped" "$dir/requirements.txt")
  else
    mapfile -t wheels < <(cd "$dir/wheels" && ls | grep -v "$skipped")
    "${pip[@]}" --no-deps "${wheels[@]/#/$dir/wheels/}"
  fi
  "${pip[@]}" --no-deps --no-build-isolation --ignore-requires-python --editable .
  # Before 3.15, Python does not read the package's .start file.
  echo 'import _mmdet_cl_finder; _mmdet_cl_finder.install()' \
    >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/mmdet_cl.pth"
}

tests() {
  # Without a GPU, these tests would all be skipped.
  "$python" -c 'import torch; torch.zeros(1, device="cuda")'
  "$python" -m pytest -m gpu | tee "$dir/results/tests.txt"
}

benchmark() {
  "$python" tools/benchmark.py --json >"$dir/results/benchmark.json"
}

accuracy() {
  local depth=50 widths='[512,1024,2048]'
  # shellcheck disable=SC2086  # CFG_OPTIONS is a list of words
  MMDET_CL_DATA=$dir "$python" -m mmdet_cl run \
    configs/gt_prime/centernet_r18_1xb16-224_voc07-small-15+5.py \
    --method unchanged finetune gt-prime auto joint \
    --work-dir "$dir/results/resnet$depth" --cfg-options \
    model.backbone.depth=$depth model.neck.in_channels="$widths" \
    model.backbone.init_cfg.checkpoint="$dir/resnet$depth.pth" \
    model.backbone.frozen_stages=1 'train_cfg.max_epochs.per_step=[20,12]' \
    train_dataloader.num_workers=8 train_dataloader.persistent_workers=True \
    ${CFG_OPTIONS:-}
  "$python" -m mmdet_cl report "$dir/results/resnet$depth"
}

if [[ $command == pack ]]; then
  pack "$@"
  exit
fi
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
mkdir -p "$dir/results"
unpack
[[ $# -gt 0 ]] || set -- install tests benchmark accuracy
for stage in "$@"; do
  case $stage in
    install | tests | benchmark | accuracy) "$stage" ;;
    *) echo "Unknown stage '$stage'." >&2 && exit 2 ;;
  esac
done
