"""How each family writes tool calls and thoughts: into a prompt, in a grammar, and out of a reply."""
