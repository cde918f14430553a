"""Replaces patterns of small ops by cheaper ones. `driver.RULES` lists the rules."""
