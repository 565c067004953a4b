"""What a chapter calls: checks, figures, reproducers and data."""
