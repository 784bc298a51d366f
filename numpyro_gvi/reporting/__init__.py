"""Results as users take them away: tables, ArviZ data, leave-one-out, influence, text and plots."""
