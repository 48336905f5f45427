#!/usr/bin/env bash
# Install the committed code as a user would, from a wheel and from a git URL,
# in a new environment outside the checkout. Use it, then uninstall it.
# Usage: tools/check_install.sh [EMPTY_DIRECTORY]
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
cd "${1:-$(mktemp -d)}"
echo "Working in $PWD"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
. env/bin/activate
git clone --quiet "$repo" source
pip wheel --quiet --no-deps --wheel-dir wheels ./source
rm -rf source

cat >child.py <<'EOF'
_base_ = [__import__('mmdet_cl').config_path('demo/boards.py')]
continual = dict(scenario=dict(steps='3+3'))
train_cfg = dict(max_epochs=1)
EOF

for source in "$(echo wheels/*.whl)[lite]" "mmdet-cl[lite] @ git+file://localhost$repo"; do
  pip install --quiet "$source"
  mmdet-cl demo # the second time, it reuses what the first trained
  test -s work_dirs/demo/report.html
  tools=$(python -c 'import mmdet; print(mmdet.__path__[0])')/.mim/tools
  rm -rf work_dirs/child
  python "$tools/train.py" child.py >child.log
  test -s work_dirs/child/epoch_1.pth
  pip uninstall --quiet --yes mmdet-cl
  if find env -iname '*mmdet[_-]cl*' | grep .; then
    echo 'Uninstalling left these behind.' >&2
    exit 1
  fi
  echo "Passed: $source"
done
