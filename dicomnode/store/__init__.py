"""The data folder: received files, results, and the database that tracks them."""
