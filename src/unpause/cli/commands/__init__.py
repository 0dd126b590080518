"""One module for each command, named as the command.

A module's docstring is its help: a summary line, then details and examples. It defines `add_arguments(parser)` and
`run(arguments) -> int`, and imports anything heavy inside `run`, so that `--help` stays quick. A command that sets the
default `after_dashes=[]` gets there whatever follows `--`.
"""
