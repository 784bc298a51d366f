"""From a start to a guide: the search, Newton's method, and small steps where that fails."""
