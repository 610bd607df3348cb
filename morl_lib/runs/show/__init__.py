"""Text and figures, as every table, page and notebook shows them."""
