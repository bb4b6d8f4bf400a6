"""What this process has of the machine: its memory and cores, its children and its log."""
