"""What run folders say, as tables and as a page. Reads files only, and loads without torch."""
