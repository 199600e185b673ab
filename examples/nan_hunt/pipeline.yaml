name: nan-hunt
source: {csv: houses.csv}
epochs: 3
stages:
  # - filter: model:has_area
  - batch: 16
    last: drop
  - train: model:step
    init: model:init
checkpoint: {every: 10}
trace: {mode: summary, statistics: [min, max], every: 6}
