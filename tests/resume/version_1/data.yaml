source: {csv: rows.csv}
shuffle: true
epochs: 2
stages:
  - map: jobs:roughen
    args: {pause: 0.002}
    workers: 2
    runner: process
    max_errors: 10
  - flat_map: jobs:copies
  - shuffle_buffer: 20
  - batch: 8
sink:
  - jsonl: out/rows.jsonl
  - parquet: out/parts/
    part_rows: 100
checkpoint: {every: 3, keep: 2}
