"""All that a target may import from skyiac."""
