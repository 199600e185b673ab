import pytest

from pipeline import Pipeline


@pytest.mark.device
def test_the_asyncio_program(python):
    process = python("-W", "error", "examples/embedded/asyncio_app.py", JAX_PLATFORMS="cpu")
    assert process.stdout.splitlines() == ["a batch of (100, 8) on cpu"] * 10 + [
        "1000 requests in 10 batches"
    ]


@pytest.mark.device
def test_the_trio_program(python):
    *alarms, total = python("-W", "error", "examples/embedded/trio_app.py").stdout.splitlines()
    assert sorted(int(line.split()[1]) for line in alarms) == [0, 5, 10, 15]
    assert total.startswith("1000 readings in ") and int(total.split()[3]) < 1000


@pytest.mark.anyio
async def test_a_plain_with_works_where_a_loop_is_running_as_in_a_notebook():
    async def double(number):
        return 2 * number

    with Pipeline(range(5)).map(double).open() as run:
        assert list(run) == [0, 2, 4, 6, 8]
