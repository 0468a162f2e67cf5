"""What every op stands on: its definition, argument checks, device facts and launching."""
