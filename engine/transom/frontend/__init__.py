"""The caller's side: from prompts to requests, and from events to replies. It never imports torch."""
