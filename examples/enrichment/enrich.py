"""Adds what an HTTP API knows about each order's company."""

import httpx


def orders(count=200):
    """Made-up orders. One in a hundred names a company that does not exist."""
    for number in range(count):
        yield {"order": number, "company": "unknown" if number % 100 == 99 else str(1000 + number * 7 % 500)}


class Enrich:
    """All the stage's tasks share one instance, and so one pool of connections."""

    def __init__(self, url):
        self.url = url

    async def __aenter__(self):
        self.client = await httpx.AsyncClient(base_url=self.url).__aenter__()

    async def __call__(self, order):
        response = await self.client.get(f"/companies/{order['company']}")
        return order | response.raise_for_status().json()

    async def __aexit__(self, *error):
        await self.client.aclose()


def is_temporary(error):
    """Whether another try could help. It cannot with a 404."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.is_server_error
    return isinstance(error, httpx.TransportError | TimeoutError)
