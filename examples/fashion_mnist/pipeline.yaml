name: fashion_mnist
source:
  python: model:load
  args: {folder: &folder "${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}", split: train}
shuffle: true
epochs: 12
stages:
  - batch: 240                  # 250 steps an epoch
    last: drop
  - train: model:step
    init: model:init
    args: {lr: 2e-3, decay_steps: 3000}
    evaluate:
      fn: model:score
      every: 500
      source:
        python: model:load
        args: {folder: *folder, split: t10k}
      stages: [{batch: 1000}]
