"""What brings an env back to where it stood: its attributes, its journal, and their file."""
