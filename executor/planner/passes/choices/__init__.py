"""The layouts and dtypes that the rules leave free, chosen so that the fewest bytes are transformed."""
