"""Plain typed data that crosses between processes and into the database. Nothing here imports torch."""
