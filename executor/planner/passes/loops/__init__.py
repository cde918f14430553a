"""The pass that simplifies loops. `driver.py` lists what it does to each."""
