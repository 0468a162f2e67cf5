"""Engines' plug-in points, served through the public API alone. Importing this imports no engine."""
