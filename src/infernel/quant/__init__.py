"""Number formats narrower than 16 bits."""
