"""The built-in layers, a module for each family. `oarlock.nn` exports them."""
