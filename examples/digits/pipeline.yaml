name: digits
source: {csv: train.csv}
shuffle: true
epochs: 40
stages:
  - batch: 64
    last: drop
  - map: model:prepare
  - train: model:step
    init: model:init
    args: {lr: 3e-3}
    evaluate:
      fn: model:score
      every: 100
      source: {csv: test.csv}
      stages: [{batch: 256}, {map: "model:prepare"}]
