"""Video diffusion that learns to continue given frames, then to follow actions. After Vista (arXiv 2405.17398)."""
