"""The matmul whose right operand stays narrow in memory: 16-bit floats, or integers of 2, 4 or 8 bits.

The operand, its scales and its zero points are each prepacked into panels, in a layout that is the same on
every target. `panels.py` widens a panel's rows in registers, to exactly the float32 weights that they stand
for. A few rows are multiplied by those at once. For more rows, a block is widened into scratch memory, and
the ordinary tiles take it from there. Rows of 8-bit integers are multiplied as integers, however many.
"""
