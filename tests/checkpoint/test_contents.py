import numpy as np

from pipeline.checkpoint.contents import RunningChecksum


def test_a_checksum_does_not_depend_on_how_the_items_are_grouped():
    circular = []
    circular.append(circular)
    items = [
        1,
        -2,
        True,
        np.int8(4),
        2**63,
        2**70,
        0.5,
        "6",
        {"n": 7},
        np.arange(3),
        np.array(9),
        circular,
        3,
        4,
    ]
    one_by_one = RunningChecksum()
    expected = [one_by_one.add([item])(1) for item in items]
    assert len(set(expected)) == len(items)
    for cut in range(len(items) + 1):
        running = RunningChecksum()
        parts = [(running.add(part), len(part)) for part in (items[:cut], items[cut:])]
        assert [after(n + 1) for after, count in parts for n in range(count)] == expected
