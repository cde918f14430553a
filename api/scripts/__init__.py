"""Running and checking scripts that import `paddle`. Importing this package changes nothing."""
