# yaml-language-server: $schema=pipeline.schema.json
name: rings
source: {csv: train.csv}
shuffle: true
epochs: 30
stages:
  - batch: 64
    last: drop
  - map: model:prepare          # the function prepare, in model.py beside this file
  - train: model:step
    init: model:init
    args: {lr: 0.3, width: 32}  # try: pipectl run pipeline.yaml stages.train.args.lr=0.1
    evaluate:
      fn: model:score
      every: 100
      source: {csv: test.csv}
      stages:
        - batch: 256
        - map: model:prepare
