name: enrichment
source: {python: "enrich:orders"}
stages:
  - map: enrich:Enrich
    args: {url: "${API:-http://127.0.0.1:8750}"}
    workers: 16
    rate: 50/s
    timeout: 10s
    retries: 3
    retry_on: enrich:is_temporary
    max_errors: 10
sink: {jsonl: "${ENRICHED:-../../runs/enriched.jsonl}"}
