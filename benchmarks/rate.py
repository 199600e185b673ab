"""1,000 calls to a loopback server that answers 429 beyond 50 in any second, as a share of that rate.

Each figure times a whole run, start-up included. With `rate`, the stage is told the limit. Without it, it
has only `retries=3` and the server's `Retry-After`. A run fails if a row is lost or set aside.
"""

import json
import subprocess
import sys
import time
import urllib.request

from examples.enrichment import api
from examples.enrichment.enrich import Enrich
from pipeline import Pipeline

ROWS = 1000
ALLOWED = 50


def share_of_rate(way: str, rate: str | None) -> float:
    def look_up(order, url):  # Defined here, so that a worker need not import this module.
        with urllib.request.urlopen(f"{url}/companies/{order['company']}") as response:
            return order | json.load(response)

    function, options = {
        "tasks": (Enrich, {"workers": 16}),
        "processes": (look_up, {"workers": 2, "runner": "process"}),
    }[way]
    with subprocess.Popen([sys.executable, api.__file__, "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            args = {"url": server.stdout.readline().strip()}
            orders = Pipeline([{"company": str(number)} for number in range(ROWS)])
            started = time.perf_counter()
            with orders.map(function, args=args, rate=rate, retries=3, **options).open() as run:
                companies = [row["company"] for row in run if "sector" in row]
            seconds = time.perf_counter() - started
        finally:
            server.terminate()
    if companies != [str(number) for number in range(ROWS)]:
        raise RuntimeError("the rows that came out are not those that went in")
    return ROWS / seconds / ALLOWED


def measure() -> dict[str, float]:
    return {
        f"{way}, {'rate' if rate else 'Retry-After alone'}": share_of_rate(way, rate)
        for way in ("tasks", "processes")
        for rate in (f"{ALLOWED}/s", None)
    }
