"""What the user asked for, bound to data: how the data reach the model, and one step on them."""
