"""Short clips for the video and try-on recipes: making them, reading them from files and scoring them.

A clip is a tensor (frames, channels, height, width) with values from -1 to 1.
"""
