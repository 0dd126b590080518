"""Where on Earth does this name sound like it is? Generative geolocation after PLONK (arXiv 2412.06781)."""
