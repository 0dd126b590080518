"""Virtual try-on on short clips: warp the garment, then blend it in. After ShineOn (arXiv 2012.10495).

A sample is one garment and a clip of someone who wears it. Pictures span -1 to 1 and masks 0 to 1.

garment       (3, height, width)           the product photo, on white
garment_mask  (1, height, width)           where the garment is in that photo
person        (frames, 3, height, width)   the truth
mask          (frames, 1, height, width)   where the garment shows on the person
body          (frames, 3, height, width)   the person without the garment
pose          (frames, 3, height, width)   a map of body parts and places on them
source        (frames, height, width, 2)   only for drawn figures: each pixel's true place in the product photo
"""
