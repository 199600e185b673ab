import os
import re

import psutil
import pytest

from pipeline import Pipeline

distributed = pytest.importorskip("distributed")


def test_a_local_cluster_admits_only_its_run():
    earlier = set(psutil.Process().children())
    pipe = Pipeline(range(3), epochs=None).map(lambda _: os.getpid(), runner="dask", name="work")
    with pipe.open(cluster="local") as run:
        assert next(run) != os.getpid()
        processes = set(psutil.Process().children()) - earlier
        ports = [each.laddr for one in processes for each in one.net_connections() if each.status == "LISTEN"]
        # The scheduler and each worker have one port, so none serves HTTP.
        assert len(ports) == len(processes)
        assert {port.ip for port in ports} == {"127.0.0.1"}
        note = run.stats().stages["work"].notes["cluster"]
        assert int(re.search(r":(\d+) over TLS", note)[1]) in {port.port for port in ports}
        strangers = {"tcp": None, "tls": distributed.Security.temporary()}
        for port in ports[:3]:
            for protocol, security in strangers.items():
                with pytest.raises(OSError):
                    distributed.Client(f"{protocol}://127.0.0.1:{port.port}", timeout=0.3, security=security)
        assert next(run) != os.getpid()
