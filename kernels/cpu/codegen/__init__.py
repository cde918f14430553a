"""Writing loop nests as LLVM IR, and turning that into machine code."""
