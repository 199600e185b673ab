import json
import threading

import pytest

from examples.enrichment.api import SECTORS, Api


@pytest.mark.parametrize("overrides", [[], ["stages.Enrich.rate=null"]])
def test_every_known_company_is_looked_up_once_over_a_few_connections(run_example, tmp_path, overrides):
    with Api() as api:
        threading.Thread(target=api.serve_forever, args=(0.01,)).start()
        try:
            overrides = [*overrides, "source.args={count: 110}"]
            run_example(
                "enrichment", tmp_path / "run", *overrides, API=api.url, ENRICHED=tmp_path / "out.jsonl"
            )
        finally:
            api.shutdown()
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["order"] for row in rows] == [order for order in range(110) if order != 99]
    assert all(row["sector"] == SECTORS[int(row["company"]) % 5] for row in rows)
    assert (api.answers[200], api.answers[404]) == (109, 1) and api.connections <= 16
    assert "404" in (tmp_path / "run" / "rejected.jsonl").read_text()
