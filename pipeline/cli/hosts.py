"""Joining a `jax.distributed` job from the command line, and leaving it without a long wait."""

from __future__ import annotations

import argparse
import os
import re
import threading

from pipeline.cli.failures import UsageError

_OPTIONS = {
    "coordinator": ("HOST:PORT", "where host 0 listens, for a run on several hosts"),
    "hosts": ("COUNT", "how many hosts take part"),
    "host_index": ("INDEX", "which of them this is, from 0"),
}
_HEARTBEAT_SECONDS = 30
_EXIT_SECONDS = 3.0


def add_hosts(parser: argparse.ArgumentParser) -> None:
    for name, (metavar, text) in _OPTIONS.items():
        variable = f"PIPECTL_{name.upper()}"
        default = os.environ.get(variable) or None
        parser.add_argument(_flag(name), metavar=metavar, default=default, help=f"{text} (${variable})")


def join_hosts(arguments: argparse.Namespace) -> bool:
    """Join the job that the flags name, if any, and return whether the run has several hosts.

    Call it before importing the user's modules, which may start JAX.
    """
    missing = [_flag(name) for name in _OPTIONS if getattr(arguments, name) is None]
    if len(missing) == len(_OPTIONS):
        return False
    if missing:
        raise UsageError(f"a run on several hosts also needs {' and '.join(missing)}")
    address, count, index = arguments.coordinator, arguments.hosts, arguments.host_index
    if not (port := re.fullmatch(r".+:(\d+)", address)) or not 0 < int(port[1]) < 1 << 16:
        raise UsageError(f'--coordinator must be HOST:PORT, as in 10.0.0.1:1234, not "{address}"')
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise UsageError(f'--host-index must be a number below --hosts, from 0, not "{index}" of "{count}"')
    if int(count) == 1:
        return False
    if not arguments.run_dir:
        raise UsageError("a run on several hosts needs --run-dir, with a folder that they all share")
    import jax

    os.environ["JAX_COORDINATOR_ADDRESS"] = address
    # That service would take SIGTERM for itself, and the run would never hear of it.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        int(count),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    return True


def leave_soon(status: int) -> None:
    """End the process in a few seconds. At exit, JAX would wait minutes for a host that is dead or busy."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
