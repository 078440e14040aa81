"""Index arrays as long as the data, held in little or no memory."""
