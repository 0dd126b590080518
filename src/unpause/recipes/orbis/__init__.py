"""A tokenizer, and a world model that predicts the next frame in its latents. After Orbis (arXiv 2507.13162)."""
