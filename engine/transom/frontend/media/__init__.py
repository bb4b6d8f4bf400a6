"""From a chat's image URLs to spans of its prompt."""
