from unpause.recipes.orbis.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
