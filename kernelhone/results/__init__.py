"""The results database. It stores and returns records, and knows nothing of what makes them."""
