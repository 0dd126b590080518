"""How large a config may be. A few lines of aliases or interpolations can otherwise expand without end."""

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 100_000
"""Values in a config, counted after aliases and interpolations are expanded."""
MAX_CHARACTERS = 10_000_000
"""All the text of a config, counted in the same way."""
MAX_INTERPOLATIONS = 5_000
MAX_INTERPOLATION_CHARACTERS = 10_000
"""The length of one value that holds an interpolation, before and after it is resolved."""
MAX_PARSED_CHARACTERS = 50_000
"""All values together that need OmegaConf's parser, which is slow."""
