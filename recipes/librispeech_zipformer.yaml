# icefall's LibriSpeech zipformer. Copy this file to icefall/egs/librispeech/ASR, or leave it here and run:
#   safetrain run --set workdir=PATH/TO/icefall/egs/librispeech/ASR recipes/librispeech_zipformer.yaml
script: zipformer/train.py
workdir: .
env:
  PYTHONPATH: ../../..
args:
  world-size: 4
  num-epochs: 30
  exp-dir: zipformer/exp
  use-fp16: true
  full-libri: true
  max-duration: 1000
