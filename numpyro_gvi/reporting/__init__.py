"""Results as users take them away: ArviZ data, text, HTML, plots and files."""
