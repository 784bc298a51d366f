"""What a robust loss needs: its power and weight, rules for its rows, and care for series and groups."""
