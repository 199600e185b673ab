"""Prints the requirements of `make test-lowest`: each dependency at its lower bound, and the test tools."""

import re
import sys
import tomllib
from pathlib import Path

FOR_DEVELOPERS = {"examples", "lint", "test"}
# pandas would hide a call that needs it. The others want newer versions than pipectl does.
LEFT_OUT = {"equinox", "opencv-python-headless", "pandas", "pipectl-jax"}


def name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def main() -> None:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    # The accelerators' extras need hardware, and only add to a dependency that has a bound.
    installed = [each for extra in extras.keys() - FOR_DEVELOPERS - {"cuda", "tpu"} for each in extras[extra]]
    wanted = [*project["dependencies"], *sorted(installed)]
    bounds = {name(each): each.partition(">=")[2] for each in wanted if ">=" in each}
    if unbounded := {*map(name, wanted)} - bounds.keys():
        sys.exit(f"pyproject.toml gives no lower bound for {', '.join(sorted(unbounded))}")
    for each in wanted:
        print(f"{each.partition('>=')[0]}=={bounds[name(each)]}")
    # Without this, pip tries hundreds of releases of boto3 to find the one that an old s3fs allows.
    print("aiobotocore[boto3]<3")
    print(*(each for each in extras["test"] if name(each) not in {*LEFT_OUT, *bounds}), sep="\n")


if __name__ == "__main__":
    main()
