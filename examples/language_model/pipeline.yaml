name: language_model
lanes: 4
epochs: null
source:
  mix:
    - {name: code, source: {jsonl: runs/corpus/code}, epochs: null, stages: &encode [map: "tokenizer:encode"]}
    - {name: docs, source: {jsonl: runs/corpus/docs}, epochs: null, stages: *encode}
    - {name: licences, source: {jsonl: runs/corpus/licences}, epochs: null, stages: *encode}
  weights: {code: 5, docs: 3, licences: 2}
  by: tokens
stages:
  - shuffle_buffer: 16
  - &pack {pack: &context 128, contiguous: true}
  - batch: 16
  - train: model:step
    init: model:init
    args: {width: 64, layers: 2, context: *context, lr: 5e-3}
    state_sharding: fsdp
    steps: 150
    evaluate:
      code: &evaluate
        source: {jsonl: runs/corpus/held_out/code.jsonl}
        stages: [map: "tokenizer:encode", *pack, batch: 16]
        fn: model:score
        weight: tokens
        every: 25
      docs: {<<: *evaluate, source: {jsonl: runs/corpus/held_out/docs.jsonl}}
      licences: {<<: *evaluate, source: {jsonl: runs/corpus/held_out/licences.jsonl}}
checkpoint: {keep_every: 25}
