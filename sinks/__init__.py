"""The store, its SQL views, and what is made from them."""
