# icefall's yesno recipe. Copy this file to icefall/egs/yesno/ASR, or leave it here and run:
#   safetrain run --set workdir=PATH/TO/icefall/egs/yesno/ASR recipes/yesno_tdnn.yaml
# The script writes to tdnn/exp, and has no flag to change that.
script: tdnn/train.py
workdir: .
env:
  PYTHONPATH: ../../..
args:
  num-epochs: 15
