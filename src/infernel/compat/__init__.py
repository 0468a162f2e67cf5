"""Other libraries' calls, with their names and argument order, on infernel's ops."""
