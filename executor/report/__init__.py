"""Explaining a plan. It is first made an `Outline`, from which come its memory, its text and its picture."""
