"""A load tester for any OpenAI-compatible server."""
