name: batch_inference
source: {files: "${IMAGES:-../../runs/images}/*.png"}
stages:
  - decode_image: data
    into: image
    size: 8
    antialias: true
  - batch: 128
  - predict: classifier:classify
    restore: ${DIGITS_RUN:-../../runs/digits}
    passthrough: path
sink: {parquet: "${PREDICTIONS:-../../runs/predictions.parquet}"}
