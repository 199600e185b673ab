"""Write a run's weights as a safetensors file, each array under its dotted path in the state.

It needs neither the model's code nor an accelerator, and holds one array in memory at a time. The file
appears whole or not at all. A PRNG key is written as its uint32 data, and `restore` makes a key of it again.
"""

from __future__ import annotations

import argparse
import math

from pipeline.cli import wording
from pipeline.cli.failures import UsageError
from pipeline.cli.messages import say
from pipeline.device.options import Restore
from pipeline.formats.safetensors import SUFFIX
from pipeline.storage.paths import locate


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL, RUN@STEP or RUN@best")
    parser.add_argument("out", metavar="OUT.safetensors", help="the file or URL to write, or to replace")
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        action="append",
        help='write only the arrays whose paths match, such as "params.*"; may be given again',
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="convert the floating-point arrays, which otherwise keep their dtypes",
    )


def execute(arguments: argparse.Namespace) -> int:
    out = locate(arguments.out, "the output")
    if not out.name.endswith(SUFFIX) or out.is_dir():
        raise UsageError(f"the output must be a file whose name ends in {SUFFIX}, not {out}")
    from pipeline.device.weights.origin import WeightsOrigin
    from pipeline.device.weights.safetensors import export

    origin = WeightsOrigin(Restore(arguments.run, only=arguments.only))
    tensors = origin.load(lambda weights: export(weights, origin.chosen(weights), out, arguments.dtype))
    values = sum(math.prod(tensor.shape) for tensor in tensors.values())
    say(
        f"wrote {wording.counted(len(tensors), 'array')} with {wording.counted(values, 'value')} "
        f"({wording.size(out.size())}) to {out}"
    )
    return 0
