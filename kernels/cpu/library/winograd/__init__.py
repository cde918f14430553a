"""Winograd's convolution for float32 3 x 3 filters with a stride of 1, and its filter's gradient.

The output is cut into square tiles. Each tile's 6 x 6 pixels, and each filter, are transformed to 36 numbers.
One matmul over the channels for each of those 36 points, and a transform back, then give 4 x 4 outputs, for a
quarter of the multiplications.

All that is transformed lives in a thread's scratch memory, the filters too: to transform them again for each
block of tiles costs less than to read four times their bytes from memory, and a weight is still held once.

The transforms round, and they mix all the pixels of a tile. So the same loops can run with tiles of one
pixel, which is direct convolution. They do where a result is not finite, and where that could be exact.
"""
