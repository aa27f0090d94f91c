"""Plans fusions and outlines them."""
