source: {csv: rows.csv}
epochs: 2
stages:
  - map: jobs:roughen
    args: {pause: 0.002}
    workers: 2
    max_errors: 10
  - batch: 12
  - predict: jobs:forward
    init: jobs:init
    passthrough: [id]
sink:
  - csv: out/rows.csv
  - jsonl: out/parts/
    part_rows: 100
checkpoint: {every: 2, keep: 2}
