"""Step programs: the ATen calls of one step, recorded and lowered to a list that C++ runs.

docs/architecture.md tells how the stages fit: recording, lowering, passes and format.
"""
