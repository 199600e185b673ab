name: embeddings
source:
  jsonl: ${TEXTS:-../../runs/texts}
  incremental: true
stages:
  - select: [id, text]
  - batch: 32
  - map: embedder:Embedder
    args: {model: Xenova/all-MiniLM-L6-v2}
    workers: 2
sink: {parquet: "${EMBEDDINGS:-../../runs/embeddings}/"}
