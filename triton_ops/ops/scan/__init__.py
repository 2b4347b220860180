"""Running sums, products, extrema and recurrences."""
