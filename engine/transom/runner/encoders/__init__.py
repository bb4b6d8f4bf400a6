"""From media to the rows that stand in for its tokens' embeddings."""
