source: {csv: rows.csv}
shuffle: true
epochs: 2
stages:
  - map: jobs:roughen
    args: {pause: 0.002}
    workers: 2
    max_errors: 10
  - flat_map: jobs:copies
  - batch: 8
    last: drop
  - train: jobs:step
    init: jobs:init
checkpoint: {every: 10, keep: 2}
