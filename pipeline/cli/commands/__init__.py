"""One module for each command, with `configure(parser)` and `execute(arguments) -> exit status`.

A module's docstring is its help. Only the one that is asked for is imported.
"""

COMMANDS = {
    "run": "run a pipeline, or resume one",
    "check": "try a pipeline on a few records, without training or writing",
    "peek": "show the first items of a pipeline or a data file",
    "graph": "show a pipeline's stages and how they will run",
    "top": "watch a run from another terminal",
    "report": "write one HTML page about a run",
    "events": "read a TensorBoard log",
    "replay": "find the line and the record that made a run's state non-finite",
    "records": "list the records that a run trained on at one step",
    "trace": "show a run's traced tensors beside the code that made them",
    "gradcheck": "check a loss's gradient numerically, on a real batch",
    "export": "write a run's weights as a safetensors file",
    "schema": "print the JSON Schema of the YAML, for editors",
    "init": "start a project",
}
