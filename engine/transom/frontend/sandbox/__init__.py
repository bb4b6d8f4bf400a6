"""Where callers' grammars and files are parsed: in processes that may crash, hang or swell without harm."""
